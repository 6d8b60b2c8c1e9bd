package node

// The settings after the ? of a source's URL. No error here quotes a value, since it may be a secret.

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/s3"
	"stoke.dev/stoke/internal/util/config"
)

// settingsOf has the keys that each kind of source takes.
var settingsOf = map[string][]string{
	"s3": {"endpoint", "region", "profile", "anonymous", "virtual-host", "requester-pays"},
	"gs": {"endpoint", "credentials-file", "anonymous"},
	"az": {"endpoint", "credentials-file", "anonymous"},
	"hf": {"endpoint"},
}

var (
	secretKey = regexp.MustCompile(`key|secret|token|passw|sig|sas|^s[a-z]$|^x-(amz|goog)-|connection`)
	plainKey  = regexp.MustCompile(`^[a-z-]{1,20}$`)
)

// errSecretInURL says where the credentials of a kind of source go.
func errSecretInURL(scheme string) error {
	fix := "give them as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in an AWS profile that ?profile=NAME names"
	switch scheme {
	case "hf":
		fix = "give the token as HF_TOKEN"
	case "gs":
		fix = "put them in a file that ?credentials-file=PATH or GOOGLE_APPLICATION_CREDENTIALS names"
	case "az":
		fix = "give them as AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or in a file that ?credentials-file=PATH names"
	}
	return errors.New("a source's URL may not hold credentials; " + fix)
}

// settings are by key. Those that are on or off are "true" or "false".
type settings map[string]string

func (s settings) has(key string) bool {
	_, ok := s[key]
	return ok
}

func (s settings) text(key, byDefault string) string {
	if s.has(key) {
		return s[key]
	}
	return byDefault
}

func (s settings) isOn(key string, byDefault bool) bool {
	return s.text(key, strconv.FormatBool(byDefault)) == "true"
}

// meansSettings reports whether what follows a ? has a value or a key, even a misspelt one.
func meansSettings(query string) bool {
	isKey := func(field string) bool { return config.Resembles(keyOf(field), settingsOf["s3"]) }
	return strings.Contains(query, "=") || slices.ContainsFunc(strings.Split(query, "&"), isKey)
}

func keyOf(given string) string {
	return strings.ToLower(strings.ReplaceAll(strings.TrimSpace(given), "_", "-"))
}

func parseSettings(scheme, query string) (settings, error) {
	found := settings{}
	for _, field := range strings.FieldsFunc(query, func(r rune) bool { return r == '&' }) {
		given, escaped, _ := strings.Cut(field, "=")
		key := keyOf(given)
		if err := checkKey(scheme, key); err != nil {
			return nil, err
		}
		if found.has(key) {
			return nil, fmt.Errorf("the source has %s twice; keep one", key)
		}
		value, err := url.PathUnescape(escaped)
		if err != nil {
			return nil, fmt.Errorf("the source's %s has a %% that begins no escape; write it as %%25", key)
		}
		found[key], err = cleanSetting(key, strings.TrimSpace(value))
		if err != nil {
			return nil, err
		}
	}
	hasKeys := found["profile"] != "" || found["credentials-file"] != "" || found.isOn("requester-pays", false)
	if hasKeys && found.isOn("anonymous", false) {
		return nil, errors.New("the source is anonymous, and has a setting that needs credentials; drop one of them")
	}
	return found, nil
}

func checkKey(scheme, key string) error {
	known := settingsOf[scheme]
	switch {
	case slices.Contains(known, key):
		return nil
	case secretKey.MatchString(key):
		return errSecretInURL(scheme)
	case plainKey.MatchString(key):
		return fmt.Errorf("%s:// has no setting %q; %s", scheme, key, config.Suggest(key, known))
	}
	return fmt.Errorf("what follows the ? is no setting of %s://; write KEY=VALUE&KEY=VALUE with %s", scheme, strings.Join(known, ", "))
}

func cleanSetting(key, value string) (string, error) {
	switch key {
	case "endpoint":
		if value != "" {
			return value, origin.CheckEndpoint(value)
		}
	case "region":
		if value != "" && !s3.ValidRegion(value) {
			return "", errors.New("the source's region is no region's name; write it like eu-west-1, or leave it out to have it found")
		}
	case "credentials-file":
		if !strings.HasPrefix(value, "/") {
			return "", errors.New("the source's credentials-file is not an absolute path; put the credentials in a file, and name that")
		}
	case "anonymous", "virtual-host", "requester-pays":
		on, err := config.Bool(value)
		if err != nil && value != "" {
			return "", fmt.Errorf("the source's %[1]s is neither true nor false; write %[1]s alone, or %[1]s=false", key)
		}
		return strconv.FormatBool(on || value == ""), nil
	}
	return value, nil
}
