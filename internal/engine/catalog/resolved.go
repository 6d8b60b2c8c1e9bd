package catalog

// A Hub cannot be listed, but it resolves a repo's name. A repo is one model and one
// listing, with its folders inside that. So no manifest can mix two commits.

import (
	"cmp"
	"context"
	"io/fs"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

const (
	// maxRefusalTTL is the longest that a Hub's refusal stands.
	maxRefusalTTL = time.Minute
	// gatedTTL is short, so that a load which follows a grant of access is cached under its hashes.
	gatedTTL = 5 * time.Second
)

// Without access, a gated repo lists with its hashes hidden. Its files then have other
// versions than they do with access, so that listing must not replace one that has them.
var errLostAccess = &origin.Error{
	Final: true, Code: origin.GatedRepo, Cause: "the repo is gated, and the daemon has no access now; check its HF_TOKEN",
}

// A resolvedSource is the namespace of a Hub.
type resolvedSource struct {
	c   *Catalog
	src *source
	hub origin.Hub
}

// check has nothing to ask for.
func (s resolvedSource) check(context.Context) error { return nil }

// repo gives the repo that p lies in, or "" above the repos.
func (s resolvedSource) repo(p string) string {
	_, key := s.c.locate(p)
	repo := s.hub.Repo(key)
	if repo == "" {
		return ""
	}
	return strings.TrimSuffix(p, key) + repo
}

func (s resolvedSource) listedIn(p string) string { return cmp.Or(s.repo(p), model.Parent(p)) }

// recordLocked never forgets a repo that was listed before: "missing" may only mean that
// the token has expired.
func (s resolvedSource) recordLocked(f *folder, got outcome) {
	hadAccess := f.isListed() && !f.listingLocked().gated
	if got.err == nil && hadAccess && got.listing.gated {
		got.err = errLostAccess
	}
	if got.err == nil {
		s.c.acceptLocked(f, got)
	} else {
		s.c.failLocked(f, got.err)
	}

	now := time.Now()
	refused := got.isGone() || origin.IsPermanent(got.err)
	if refused && !got.began.Before(f.expired) { // So that failed lookups cost no requests.
		f.setDueLocked(now.Add(cmp.Or(min(s.c.opts.TTL, maxRefusalTTL), coolDown)))
	}
	gated := f.isListed() && f.listingLocked().gated
	if soon := now.Add(gatedTTL); gated && f.due.After(soon) {
		f.setDueLocked(soon)
	}
}

func (s resolvedSource) list(ctx context.Context, dir string) (*Listing, error) {
	repo := s.repo(dir)
	if repo == "" {
		return s.listSeen(ctx, dir)
	}
	l, err := s.c.listing(ctx, repo, fresh)
	if err != nil || repo == dir {
		return l, err
	}
	e, _ := l.at(dir[len(repo):])
	if !e.Dir {
		return nil, notFound(dir)
	}
	return &Listing{Entries: e.Inside}, nil
}

// checkName is for a folder above the repos, which the Hub lists as empty, with no request.
func (s resolvedSource) checkName(ctx context.Context, dir string) error {
	_, key := s.c.locate(dir)
	for _, err := range s.hub.List(ctx, key) {
		return err
	}
	return nil
}

// listSeen gives a folder above the repos, which shows those that have been listed here.
func (s resolvedSource) listSeen(ctx context.Context, dir string) (*Listing, error) {
	if err := s.checkName(ctx, dir); err != nil {
		return nil, err
	}
	var seen []origin.Entry
	s.c.mu.Lock()
	if f := s.c.findLocked(dir); f != nil {
		for name, child := range f.children {
			if child.listings > 0 {
				seen = append(seen, origin.Entry{Name: name, Dir: true})
			}
		}
	}
	s.c.mu.Unlock()
	l, _ := newListing(seen)
	return l, nil
}

func (s resolvedSource) lookup(ctx context.Context, p string) (origin.Entry, error) {
	repo := s.repo(p)
	if repo == "" {
		return folderEntry(p), s.checkName(ctx, p)
	}
	l, err := s.c.listing(ctx, repo, fresh)
	if err != nil {
		return origin.Entry{}, err
	}
	if repo == p {
		return folderEntry(p), nil
	}
	e, ok := l.at(p[len(repo):])
	if !ok {
		return e, fs.ErrNotExist
	}
	return e, nil
}

func (s resolvedSource) model(ctx context.Context, p string, _ Purpose) (*Manifest, string, error) {
	if _, err := s.lookup(ctx, p); err != nil {
		return nil, "", err
	}
	repo := s.repo(p)
	if repo == "" {
		return &Manifest{Name: p, Revision: model.Revision(nil), Source: s.hub.ID(), Dir: p}, "", nil
	}
	l, err := s.c.listing(ctx, repo, anyAge)
	if err != nil {
		return nil, "", err
	}
	return s.c.manifestOf(s.src, treeOfOne(repo, l, true)), strings.TrimPrefix(p[len(repo):], "/"), nil
}
