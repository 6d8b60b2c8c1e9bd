package hf

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const (
	maxEntries = 1_000_000
	maxTrees   = 16
)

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
	}
	if !isHex(info.SHA, 40) || isHex(revision, 40) && info.SHA != revision {
		return nil, s.notTheHub(repo, s.endpoint)
	}
	if t := s.knownTree(repo, info.SHA); t != nil {
		return t, nil
	}
	origin.Progress(ctx)
	modified, _ := time.Parse(time.RFC3339, info.LastModified) // Mirrors may not say.
	files, err := s.files(ctx, repo, info.SHA, max(0, modified.Unix()))
	if err != nil {
		return nil, err
	}
	t := &tree{commit: info.SHA, files: files}
	gated := slices.ContainsFunc(files, func(f origin.Entry) bool { return f.Gated })
	if !gated { // Once access is given, the same commit lists with its hashes.
		s.remember(repo, t)
	}
	return t, nil
}

// files reads every page of a commit's tree.
func (s *Source) files(ctx context.Context, repo, commit string, modified int64) (files []origin.Entry, err error) {
	next := s.url("api/models", repo, "tree", commit)
	next.RawQuery = "recursive=true&expand=false"
	seen, entries := map[string]bool{}, 0
	for next != nil {
		if seen[next.String()] || entries > maxEntries {
			cause := fmt.Sprintf("hf://%s: its tree has no end, or over %d entries; check --hf-endpoint", repo, maxEntries)
			return nil, &origin.Error{Final: true, Cause: cause}
		}
		seen[next.String()] = true
		var page []treeEntry
		next, err = s.getJSON(ctx, repo, next, &page)
		if err != nil {
			return nil, err
		}
		if len(page) > 0 {
			origin.Progress(ctx)
		}
		entries += len(page)
		for _, e := range page {
			if e.Type == "file" {
				digest, size := e.content()
				files = append(files, origin.Entry{
					Name: e.Path, Size: size, Version: versionOf(digest, commit), Digest: digest, ModTime: modified, Gated: e.starred(),
				})
			}
		}
	}
	slices.SortFunc(files, func(a, b origin.Entry) int { return cmp.Compare(a.Name, b.Name) })
	return files, nil
}

func (s *Source) remember(repo string, t *tree) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.trees {
		if len(s.trees) >= maxTrees {
			delete(s.trees, key)
		}
	}
	s.trees[repo+"@"+t.commit] = t
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             *struct {
		OID  string
		Size int64
	}
}

// content has no digest where a mirror gives no hash, or the Hub hides that of a gated file.
func (e treeEntry) content() (origin.Checksum, int64) {
	switch {
	case e.LFS != nil && isHex(e.LFS.OID, 64):
		return origin.Checksum{Algorithm: origin.SHA256, Hex: e.LFS.OID}, cmp.Or(e.LFS.Size, e.Size)
	case e.LFS == nil && isHex(e.OID, 40):
		return origin.Checksum{Algorithm: origin.GitBlob, Hex: e.OID}, e.Size
	}
	return origin.Checksum{}, e.Size
}

func (e treeEntry) starred() bool {
	if e.LFS != nil {
		return strings.Contains(e.LFS.OID, "*")
	}
	return strings.Contains(e.OID, "*")
}
