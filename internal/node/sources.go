package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/origin/file"
	"stoke.dev/stoke/internal/origin/hf"
	"stoke.dev/stoke/internal/origin/s3"
)

// A Source is one --source.
type Source struct {
	Name, URL          string
	scheme, host, path string
}

var (
	sourcePattern = regexp.MustCompile(`^(?:([^=:]*)=)?\s*((\w+)://([^/]*)(.*))$`)
	bucketName    = regexp.MustCompile(`^[\w.-]+$`)
)

// ParseSource reads [NAME=]URL.
func ParseSource(text string) (Source, error) {
	m := sourcePattern.FindStringSubmatch(strings.TrimSpace(text))
	if m == nil {
		return Source{}, fmt.Errorf("%q is not a source; write s3://bucket/prefix, hf:// or file:///folder, with NAME= before it if there are several", text)
	}
	s := Source{Name: strings.TrimSpace(m[1]), URL: m[2], scheme: strings.ToLower(m[3]), host: m[4], path: m[5]}
	switch {
	case strings.Contains(s.host, "@") || strings.Contains(s.host, ":") && strings.Contains(s.path, "@"): // Not quoted, since it holds a secret.
		return s, errors.New("a source's URL may not hold credentials; give them as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or HF_TOKEN")
	case s.scheme == "hf" && (s.host != "" && !hf.ValidName(s.host) || strings.Trim(s.path, "/") != ""):
		return s, fmt.Errorf("%q is neither hf:// nor hf://ORG; repos are named under the mount, like /models/org/name", s.URL)
	case s.Name == "." || s.Name == ".." || strings.Contains(s.Name, "/") || len(s.Name) > 255:
		return s, fmt.Errorf("%q cannot name a source; it must be the name of one folder", s.Name)
	case s.scheme == "s3" && !bucketName.MatchString(s.host):
		return s, fmt.Errorf("%q names no bucket; write s3://bucket/prefix, and give a server with --s3-endpoint", s.URL)
	case s.scheme == "file" && (s.host != "" && s.host != "localhost" || s.path == ""):
		return s, fmt.Errorf("%q is not an absolute path; write file:///folder, with three slashes", s.URL)
	case s.scheme == "file":
		// People paste both plain paths and escaped URLs.
		if decoded, err := url.PathUnescape(s.path); err == nil && decoded != s.path && !exists(s.path) {
			s.path = decoded
		}
		s.path = filepath.Clean(s.path)
	case s.scheme != "s3" && s.scheme != "hf":
		return s, fmt.Errorf("%s:// is not a kind of source; use s3://bucket/prefix (with --s3-endpoint for a server of your own), hf:// or file:///folder", s.scheme)
	}
	return s, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// CheckSources says whether the sources can share one mount.
func CheckSources(sources []Source) error {
	if len(sources) == 0 {
		return errors.New("no source is given; pass --source s3://bucket/prefix, or try `stoke demo`")
	}
	seen := map[string]bool{}
	for _, s := range sources {
		if s.Name == "" && len(sources) > 1 {
			return fmt.Errorf("with several sources each needs a folder's name; write --source NAME=%s", s.URL)
		}
		if seen[s.Name] {
			return fmt.Errorf("two sources are named %q; rename one", s.Name)
		}
		seen[s.Name] = true
	}
	return nil
}

func openSources(ctx context.Context, cfg Config) ([]catalog.Root, error) {
	roots := make([]catalog.Root, len(cfg.Sources))
	for i, s := range cfg.Sources {
		roots[i].Name = s.Name
		var err error
		switch s.scheme {
		case "file":
			roots[i].Source = file.New(s.path, cfg.Log)
		case "hf":
			endpoint := cmp.Or(cfg.HFEndpoint, os.Getenv("HF_ENDPOINT"), hf.DefaultEndpoint)
			roots[i].Source, err = hf.New(endpoint, s.host, cfg.ReadTimeout)
			if err == nil && isSelf(endpoint, cfg.Listen) {
				err = fmt.Errorf("the Hub's endpoint %s is this daemon itself; HF_ENDPOINT is for its clients, so pass it --hf-endpoint %s", endpoint, hf.DefaultEndpoint)
			}
		default:
			opts := cfg.S3
			opts.Patience = cfg.ReadTimeout
			roots[i].Source, err = s3.New(ctx, s.host, s.path, opts)
		}
		if err != nil {
			return nil, err
		}
	}
	return roots, nil
}

func isSelf(endpoint, listen string) bool {
	u, _ := url.Parse(endpoint)
	host, port, _ := net.SplitHostPort(listen)
	name, _ := os.Hostname()
	everywhere := host == "" || net.ParseIP(host).IsUnspecified()
	local := func(host string) bool { return host == "localhost" || host == "127.0.0.1" || host == "::1" }
	return port != "" && u.Port() == port && (u.Hostname() == host || local(u.Hostname()) && (everywhere || local(host)) || everywhere && u.Hostname() == name)
}
