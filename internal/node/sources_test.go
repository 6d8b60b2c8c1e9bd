package node

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/origin/s3"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/util/config"
)

func FuzzParseSource(f *testing.F) {
	for _, seed := range []string{
		"s3://bucket/prefix", "hub = hf://org/", "file:///a%20b", "..=s3://key:sec/ret@bucket", "az://a/c?anonymous&x=%",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := ParseSource(text)
		leavesItsFolder := strings.Contains(s.Name, "/") || s.Name == ".."
		if err == nil && (leavesItsFolder || strings.Contains(s.host, "@")) {
			t.Errorf("%q gave %+v", text, s)
		}
	})
}

func TestASourcesOwnSettingsBeatTheFlags(t *testing.T) {
	flags := s3.Options{Endpoint: "http://flag", Region: "flag", Anonymous: true, VirtualHost: true}
	for text, want := range map[string]s3.Options{
		"s3://b/p": flags,
		"n=s3://b?endpoint=http://h:9/a%26b&Region=r&profile=me@corp&virtual_host=no&requester-pays&": {
			Endpoint: "http://h:9/a&b", Region: "r", Profile: "me@corp", RequesterPays: true, OwnEndpoint: true,
		},
		"s3://b?endpoint=&region=&anonymous=false": {VirtualHost: true, OwnEndpoint: true, OwnAnonymous: true},
	} {
		s, err := ParseSource(text)
		if got := s.s3Options(flags); err != nil || got != want {
			t.Errorf("%s gave %+v, %v", text, got, err)
		}
	}
}

func TestAWrongSourceNamesTheFixAndNoSecret(t *testing.T) {
	for text, want := range map[string]string{
		"s3://b?regoin=hunter2":                      `did you mean "region"?`,
		"s3://b/p?Anonymus":                          `did you mean "anonymous"?`,
		"s3://b/p?colour=hunter2":                    "the keys are endpoint,",
		"gs://b?region=hunter2":                      "the keys are endpoint,",
		"s3://b?hunter2":                             "write KEY=VALUE",
		"s3://b?aws_secret_access_key=hunter2":       "?profile=NAME",
		"s3://id:hunter2?x/y@b":                      "may not hold credentials",
		"s3://b?endpoint=http://id:hunter2@h":        "no user, password or token",
		"az://a/c?endpoint=https://h?sig=hunter2":    "no user, password or token",
		"az://a/c?sv=2024&sig=hunter2":               "AZURE_STORAGE_SAS_TOKEN",
		"az://a/c?credentials-file=hunter2":          "not an absolute path",
		"az://a.blob.core.windows.net/c?sig=hunter2": "az://account/container/prefix",
		"az://a":                           "az://account/container/prefix",
		"AccountName=a;AccountKey=hunter2": "is not a source",
		"hf://?token=hunter2":              "HF_TOKEN",
		"bucket?secret=hunter2":            "is not a source",
		"s3://b?anonymous=hunter2":         "neither true nor false",
		"s3://b?region=hunter2/":           "like eu-west-1",
		"s3://b?region=a&region=b":         "twice",
		"s3://b?anonymous&profile=p":       "drop one",
	} {
		_, err := ParseSource(text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s gave %v; want %s", text, err, want)
		}
	}
}

// Cached bytes are filed under these.
func TestASourcesIDNamesOnlyItsPlace(t *testing.T) {
	for _, setting := range s3stub.Env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	for text, want := range map[string]string{
		"s3://b/p": "s3://b/p/ at http://flag",
		"s3://b/p/?endpoint=http://flag/&region=r&requester-pays&virtual-host": "s3://b/p/ at http://flag",
		"s3://b/why?/not":                        "s3://b/why?/not/ at http://flag",
		"s3://b/why?":                            "s3://b/why?/ at http://flag",
		"s3://b/q?&a":                            "s3://b/q?&a/ at http://flag",
		"s3://b/p?anonymous":                     "s3://b/p/ at http://flag",
		"s3://b?endpoint=http://own":             "s3://b/ at http://own",
		"gs://b/p?anonymous":                     "gs://b/p/",
		"gs://b?endpoint=http://own/storage/v1/": "gs://b/ at http://own",
		"az://a/c/p/q?credentials-file=/key":     "az://a/c/p/q/",
	} {
		s, err := ParseSource(text)
		if err != nil {
			t.Fatal(err)
		}
		opened, err := (&daemon{}).openSource(t.Context(), s, SourceConfig{S3: s3.Options{Endpoint: "http://flag"}})
		if err != nil {
			t.Fatal(err)
		}
		if opened.ID() != want {
			t.Errorf("%s is filed under %q; want %q", text, opened.ID(), want)
		}
	}
}

func TestASourceMayBeAMap(t *testing.T) {
	for yaml, want := range map[string]string{
		"{a: {url: 's3://b', endpoint: 'http://h', anonymous: yes, region: }}": "[{a s3://b?endpoint=http://h&anonymous=yes}]",
		"[{name: a, url: 's3://b?region=r', profile: 'x&y'}, b=hf://]":         "[{a s3://b?region=r&profile=x%26y} {b hf://}]",
		"{url: 'gs://b', endpoint: 'http://h'}":                                "[{ gs://b?endpoint=http://h}]",
		"{url: 's3://b'}":                                                      "[{url s3://b}]",
		"[{url: 's3://b'}, {other: 's3://c'}]":                                 "[{url s3://b} {other s3://c}]",
		"{a: {url: 's3://b'}}":                                                 "[{a s3://b}]",
		"{url: 's3://b', other: 's3://c'}":                                     "[{url s3://b} {other s3://c}]",
		"{a: {endpoint: 'http://h'}}":                                          "line 1: a has no url",
		"{a: {url: 's3://b', secret_key: x}}":                                  "line 1: source: a source's URL may not hold",
		"{a: {url: 'file:///b', region: r}}":                                   "has no settings",
	} {
		file := t.TempDir() + "/c.yaml"
		if err := os.WriteFile(file, []byte("source: "+yaml), 0o600); err != nil {
			t.Fatal(err)
		}
		var set sourceSet
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		config.URLsVar(flags, &set.Sources, "source", "", ParseSource, "")
		flags.String(config.FileFlag, file, "")
		err := config.Apply(flags)
		if got := fmt.Sprint(set.status(), err); !strings.Contains(got, want) {
			t.Errorf("%s gave %s", yaml, got)
		}
	}
}
