// Package hf is the hf:// source: the Hugging Face Hub, or a mirror of it.
//
// A key is ORG/NAME[@REVISION]/PATH. Listing a repo resolves its revision to a commit
// and takes that commit's whole tree. Each file's version names the commit, so every
// read does too. The Hub is asked once a file for a link, and ranges go to that.
package hf

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"iter"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// DefaultEndpoint is the public Hub.
const DefaultEndpoint = "https://huggingface.co"

// Source serves the repos of one Hub, or of one organisation on it.
type Source struct {
	endpoint *url.URL
	org      string
	hub, cdn *http.Client
	patience time.Duration

	mu     sync.Mutex // Guards the fields below.
	pauses map[bucket]pause
	trees  map[string]*tree
	links  map[string]*link
}

// New returns the source, which waits up to patience for an answer. It sends no request.
func New(endpoint, org string, patience time.Duration) (*Source, error) {
	u, err := url.Parse(strings.TrimRight(endpoint, "/"))
	if err != nil || !origin.IsPlainURL(u) || u.RawQuery != "" {
		return nil, errors.New("the Hub's endpoint is not a plain http or https URL; " +
			"write --hf-endpoint or HF_ENDPOINT like " + DefaultEndpoint + ", and give a token as HF_TOKEN")
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	origin.TuneTransport(transport, patience)
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Source{
		endpoint: u, org: org, patience: patience,
		hub: &http.Client{Transport: transport, CheckRedirect: stay}, cdn: &http.Client{Transport: transport},
		pauses: map[bucket]pause{}, trees: map[string]*tree{}, links: map[string]*link{},
	}, nil
}

// ID implements origin.Source.
func (s *Source) ID() string { return "hf://" + s.org + " at " + s.endpoint.String() }

// Repo implements origin.Hub. A revision that begins with refs/ takes three parts of
// the path. A repo with no organisation is told from one by its revision: gpt2@main.
func (s *Source) Repo(key string) string {
	parts, n := strings.Split(key, "/"), 2
	if s.org != "" || strings.Contains(parts[0], "@") {
		n = 1
	}
	if len(parts) >= n && strings.HasSuffix(parts[n-1], "@refs") {
		n += 2
	}
	if len(parts) < n {
		return ""
	}
	return strings.Join(parts[:n], "/")
}

var namePattern = regexp.MustCompile(`^\w([\w.-]{0,94}\w)?$`)

// ValidName reports whether the Hub allows this name for an organisation or a repo.
func ValidName(name string) bool {
	return namePattern.MatchString(name) && !strings.Contains(name, "--") && !strings.Contains(name, "..")
}

// split gives the repo's id, its revision, and the path in it.
func (s *Source) split(key string) (repo, revision, path string, ok bool) {
	root := s.Repo(key)
	repo, revision, named := strings.Cut(cmp.Or(root, key), "@")
	if s.org != "" {
		repo = s.org + "/" + repo
	}
	revision = strings.NewReplacer("%2F", "/", "%2f", "/").Replace(revision)
	badRepo := slices.ContainsFunc(strings.Split(repo, "/"), func(name string) bool { return !ValidName(name) })
	badRevision := revision == "" || revision == "." || strings.Contains(revision, "..")
	valid := !badRepo && (!named || !badRevision)
	ok = key == "" || valid
	return repo, cmp.Or(revision, "main"), strings.TrimPrefix(key[len(root):], "/"), ok
}

// List implements origin.Source.
func (s *Source) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		entries, err := s.list(ctx, dir)
		if err != nil {
			yield(origin.Entry{}, err)
		}
		for _, e := range entries {
			if !yield(e, nil) {
				return
			}
		}
	}
}

func (s *Source) list(ctx context.Context, dir string) ([]origin.Entry, error) {
	repo, revision, path, ok := s.split(dir)
	if !ok {
		return nil, fs.ErrNotExist
	} else if s.Repo(dir) == "" {
		return nil, nil
	}
	t, err := s.tree(ctx, repo, revision)
	if err != nil {
		return nil, err
	} else if path == "" {
		return t.children(t.files, 0), nil
	}
	files := slices.DeleteFunc(slices.Clone(t.files), func(f origin.Entry) bool { return !strings.HasPrefix(f.Name, path+"/") })
	if len(files) == 0 {
		return nil, fs.ErrNotExist
	}
	return t.children(files, len(path)+1), nil
}
