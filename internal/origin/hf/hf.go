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
	"fmt"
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

const (
	maxFiles = 1_000_000
	maxTrees = 16
)

// Source serves the repos of one Hub, or of one organisation on it.
type Source struct {
	endpoint *url.URL
	org      string
	hub, cdn *http.Client

	mu    sync.Mutex // Guards the fields below.
	quiet time.Time  // The Hub has asked for no request before this.
	trees map[string]*tree
	links map[string]*link
}

// New returns the source. It sends no request.
func New(endpoint, org string) (*Source, error) {
	u, err := url.Parse(strings.TrimRight(endpoint, "/"))
	if err != nil || u.Host == "" || u.User != nil || u.RawQuery != "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("the Hub's endpoint is not a plain http or https URL; write --hf-endpoint or HF_ENDPOINT like " + DefaultEndpoint + ", and give a token as HF_TOKEN")
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	origin.TuneTransport(transport)
	return &Source{
		endpoint: u, org: org, trees: map[string]*tree{}, links: map[string]*link{}, cdn: &http.Client{Transport: transport},
		hub: &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }},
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
	ok = key == "" || !slices.ContainsFunc(strings.Split(repo, "/"), func(name string) bool { return !ValidName(name) }) &&
		(!named || revision != "" && revision != "." && !strings.Contains(revision, ".."))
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

// A tree is the files of one commit, named by their paths and sorted. It never changes.
type tree struct {
	commit string
	files  []origin.Entry
}

// children nests files that share the first skip bytes of their paths.
func (t *tree) children(files []origin.Entry, skip int) (list []origin.Entry) {
	for len(files) > 0 {
		e, n := files[0], 1
		name, _, deeper := strings.Cut(e.Name[skip:], "/")
		if deeper {
			prefix := e.Name[:skip+len(name)+1]
			for n < len(files) && strings.HasPrefix(files[n].Name, prefix) {
				n++
			}
			e = origin.Entry{Dir: true, Version: t.commit, Inside: t.children(files[:n], len(prefix))}
		}
		e.Name = name
		list, files = append(list, e), files[n:]
	}
	return list
}

func isHex(text string, digits int) bool {
	return len(text) == digits && strings.Trim(text, "0123456789abcdef") == ""
}

func (s *Source) knownTree(repo, commit string) *tree {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trees[repo+"@"+commit]
}

func (s *Source) tree(ctx context.Context, repo, revision string) (*tree, error) {
	if t := s.knownTree(repo, revision); t != nil {
		return t, nil
	}
	var info struct {
		SHA          string
		LastModified string
	}
	if _, err := s.getJSON(ctx, repo, s.url("api/models", repo, "revision", url.PathEscape(revision)), &info); err != nil {
		return nil, err
	} else if !isHex(info.SHA, 40) || isHex(revision, 40) && info.SHA != revision {
		return nil, s.notTheHub(repo)
	} else if t := s.knownTree(repo, info.SHA); t != nil {
		return t, nil
	}
	t := &tree{commit: info.SHA}
	modified, _ := time.Parse(time.RFC3339, info.LastModified) // Mirrors may not say.
	next := s.url("api/models", repo, "tree", t.commit)
	next.RawQuery = "recursive=true&expand=false"
	for seen := map[string]bool{}; next != nil; {
		if seen[next.String()] || len(t.files) > maxFiles {
			return nil, &origin.Error{Final: true, Cause: fmt.Sprintf("hf://%s: its tree has no end, or over %d files; check --hf-endpoint", repo, maxFiles)}
		}
		seen[next.String()] = true
		var page []treeEntry
		var err error
		if next, err = s.getJSON(ctx, repo, next, &page); err != nil {
			return nil, err
		}
		for _, e := range page {
			if e.Type == "file" {
				content, size := e.content()
				t.files = append(t.files, origin.Entry{Name: e.Path, Size: size, Version: content.At(t.commit), ModTime: max(0, modified.Unix())})
			}
		}
	}
	slices.SortFunc(t.files, func(a, b origin.Entry) int { return cmp.Compare(a.Name, b.Name) })

	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.trees {
		if len(s.trees) >= maxTrees {
			delete(s.trees, key)
		}
	}
	s.trees[repo+"@"+t.commit] = t
	return t, nil
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             *struct {
		OID  string
		Size int64
	}
}

// content is opaque where a mirror gives no hash, or the Hub hides that of a gated file.
func (e treeEntry) content() (origin.Checksum, int64) {
	switch {
	case e.LFS != nil && isHex(e.LFS.OID, 64):
		return origin.Checksum{Algorithm: origin.SHA256, Hex: e.LFS.OID}, cmp.Or(e.LFS.Size, e.Size)
	case e.LFS == nil && isHex(e.OID, 40):
		return origin.Checksum{Algorithm: origin.GitBlob, Hex: e.OID}, e.Size
	}
	return origin.Checksum{Algorithm: origin.Opaque}, e.Size
}

// Checksum implements origin.Source. It needs no request.
func (s *Source) Checksum(_ context.Context, obj origin.Object) (*origin.Checksum, error) {
	if content, _ := origin.SplitVersion(obj.Version); content.New(0) != nil {
		return &content, nil
	}
	return nil, nil
}
