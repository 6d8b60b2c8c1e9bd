package node

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"stoke.dev/stoke/internal/origin/hf"
)

// A Source is one --source.
type Source struct {
	Name, URL          string
	scheme, host, path string
	settings           settings
}

var (
	sourcePattern = regexp.MustCompile(`^(?:([^=:]*)=)?\s*((\w+)://(.*))$`)
	bucketName    = regexp.MustCompile(`^[\w.-]+$`)
	accountName   = regexp.MustCompile(`^[a-z0-9]+$`)
	containerName = regexp.MustCompile(`^\$?[a-z0-9-]+$`)
)

const sourceForms = "s3://bucket/prefix, gs://bucket/prefix, az://account/container/prefix, hf:// or file:///folder"

// ParseSource reads [NAME=]URL, whose query is the source's own settings.
func ParseSource(text string) (Source, error) {
	m := sourcePattern.FindStringSubmatch(strings.TrimSpace(text))
	if m == nil {
		const advice = "%q is not a source; write %s, with NAME= before it if there are several"
		return Source{}, fmt.Errorf(advice, quotable(text), sourceForms)
	}
	s := Source{Name: strings.TrimSpace(m[1]), URL: m[2], scheme: strings.ToLower(m[3])}
	place, query := cutQuery(s.scheme, m[4])
	s.host, _, _ = strings.Cut(place, "/")
	s.path = place[len(s.host):]
	delimiterInPassword := strings.Contains(s.host, ":") && strings.Contains(m[4], "@")
	if strings.Contains(s.host, "@") || delimiterInPassword {
		return s, errSecretInURL(s.scheme)
	}
	isOneFolder := s.Name != "." && s.Name != ".." && !strings.Contains(s.Name, "/")
	if !isOneFolder || len(s.Name) > 255 {
		return s, fmt.Errorf("%q cannot name a source; it must be the name of one folder", s.Name)
	}
	err := s.checkPlace()
	if err == nil {
		s.settings, err = parseSettings(s.scheme, query)
	}
	return s, err
}

// quotable cuts off a query, or the rest of a connection string, since those may hold a secret.
func quotable(text string) string {
	if end := strings.IndexAny(text, "?;"); end >= 0 {
		return text[:end]
	}
	return text
}

// cutQuery splits a URL at its first ?. A folder has no settings, and a bucket's prefix may hold a ? of its own.
func cutQuery(scheme, rest string) (place, query string) {
	if scheme == "file" {
		return rest, ""
	}
	place, query, _ = strings.Cut(rest, "?")
	isInPrefix := scheme != "hf" && strings.Contains(place, "/")
	if isInPrefix && !meansSettings(query) {
		return rest, ""
	}
	return place, query
}

// checkPlace checks the host and the path by the rules of the scheme, and cleans a file's path.
func (s *Source) checkPlace() error {
	place := quotable(s.URL)
	switch s.scheme {
	case "hf":
		badOrganisation := s.host != "" && !hf.ValidName(s.host)
		if badOrganisation || strings.Trim(s.path, "/") != "" {
			return fmt.Errorf("%q is neither hf:// nor hf://ORG; repos are named under the mount, like /models/org/name", place)
		}
	case "s3":
		if !bucketName.MatchString(s.host) {
			return fmt.Errorf("%q names no bucket; write s3://bucket/prefix, and give a server with --s3-endpoint", place)
		}
	case "gs":
		if !bucketName.MatchString(s.host) {
			return fmt.Errorf("%q names no bucket; write gs://bucket/prefix, and give a server with ?endpoint=URL", place)
		}
	case "az":
		if container, _ := s.container(); !accountName.MatchString(s.host) || !containerName.MatchString(container) {
			return fmt.Errorf("%q names no account and container; write az://account/container/prefix, in lower case and with no domain", place)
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
		return fmt.Errorf("%s:// is not a kind of source; use %s, with ?endpoint=URL for a server of your own", s.scheme, sourceForms)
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
