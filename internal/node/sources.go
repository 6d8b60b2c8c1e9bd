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
		return Source{}, fmt.Errorf("%q is not a source; write s3://bucket/prefix, hf:// or file:///folder, "+
			"with NAME= before it if there are several", text)
	}
	s := Source{Name: strings.TrimSpace(m[1]), URL: m[2], scheme: strings.ToLower(m[3]), host: m[4], path: m[5]}
	slashInPassword := strings.Contains(s.host, ":") && strings.Contains(s.path, "@")
	if strings.Contains(s.host, "@") || slashInPassword { // The URL is not quoted, since it holds a secret.
		return s, errors.New("a source's URL may not hold credentials; give them as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or HF_TOKEN")
	}
	isOneFolder := s.Name != "." && s.Name != ".." && !strings.Contains(s.Name, "/")
	if !isOneFolder || len(s.Name) > 255 {
		return s, fmt.Errorf("%q cannot name a source; it must be the name of one folder", s.Name)
	}
	err := s.checkPlace()
	return s, err
}

// checkPlace checks the host and the path by the rules of the scheme, and cleans a file's path.
func (s *Source) checkPlace() error {
	switch s.scheme {
	case "hf":
		badOrganisation := s.host != "" && !hf.ValidName(s.host)
		if badOrganisation || strings.Trim(s.path, "/") != "" {
			return fmt.Errorf("%q is neither hf:// nor hf://ORG; repos are named under the mount, like /models/org/name", s.URL)
		}
	case "s3":
		if !bucketName.MatchString(s.host) {
			return fmt.Errorf("%q names no bucket; write s3://bucket/prefix, and give a server with --s3-endpoint", s.URL)
		}
	case "file":
		isRemote := s.host != "" && s.host != "localhost"
		if isRemote || s.path == "" {
			return fmt.Errorf("%q is not an absolute path; write file:///folder, with three slashes", s.URL)
		}
		// People paste both plain paths and escaped URLs.
		if decoded, err := url.PathUnescape(s.path); err == nil && decoded != s.path && !exists(s.path) {
			s.path = decoded
		}
		s.path = filepath.Clean(s.path)
	default:
		return fmt.Errorf("%s:// is not a kind of source; use s3://bucket/prefix (with --s3-endpoint for a server of your own), "+
			"hf:// or file:///folder", s.scheme)
	}
	return nil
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
				err = fmt.Errorf("the Hub's endpoint %s is this daemon itself; HF_ENDPOINT is for its clients, so pass it --hf-endpoint %s",
					endpoint, hf.DefaultEndpoint)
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

// isSelf reports whether an endpoint is the address that this daemon listens on.
func isSelf(endpoint, listen string) bool {
	u, _ := url.Parse(endpoint)
	host, port, _ := net.SplitHostPort(listen)
	if port == "" || u.Port() != port {
		return false
	}
	everywhere := host == "" || net.ParseIP(host).IsUnspecified()
	machine, _ := os.Hostname()
	switch {
	case u.Hostname() == host:
		return true
	case isLoopback(u.Hostname()):
		return everywhere || isLoopback(host)
	}
	return everywhere && u.Hostname() == machine
}

func isLoopback(host string) bool { return host == "localhost" || host == "127.0.0.1" || host == "::1" }
