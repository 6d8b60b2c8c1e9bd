package hubserver

import (
	"context"
	"errors"
	"strings"

	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/server/access"
)

// A repo is one revision of a model, in the Hub's terms.
type repo struct {
	store.Snapshot
	id     string // As the client wrote it.
	server *Server
}

func (m repo) commit() string { return m.HubCommit() }

// find gives the repo that a call names, if its caller may read that.
func (s *Server) find(ctx context.Context, c call) (repo, error) {
	name := s.repos.Place(c.repo)
	if !access.Caller(ctx).May(tenant.Reader, name) {
		return repo{}, noSuchRepo(name)
	}
	snapshot, err := s.repos.Find(ctx, c.repo, c.revision)
	return repo{snapshot, c.repo, s}, err
}

func noSuchRepo(name string) error {
	return missing(origin.RepoNotFound, "there is no model %s that this token may read", name)
}

// Repos says what a Hub's ids and revisions mean. The mount's Hub cache asks it too, since
// a client that is told two commits for one branch tries to write to its cache.
type Repos struct {
	Store   *store.Store
	Aliases []Alias
}

// Find gives a repo at a branch, a tag or a commit, or an fs.ErrNotExist. It checks no rights.
func (r Repos) Find(ctx context.Context, id, revision string) (store.Snapshot, error) {
	name := r.Place(id)
	lookUp := func(name string) (found store.Snapshot, absent bool, err error) {
		found, err = r.Store.Shown(ctx, name)
		_, absent = errors.AsType[*refusal.Error](err)
		return found, absent, err
	}
	onMain := revision == "main"
	atRevision := name + "@" + strings.ReplaceAll(revision, "/", "%2F")
	if !onMain {
		found, absent, err := lookUp(atRevision)
		if !absent {
			return found, err
		}
	}
	found, absent, err := lookUp(name)
	switch {
	case absent && onMain && !strings.Contains(id, "/"): // On a Hub, one with no organisation.
		found, absent, err = lookUp(atRevision)
	case err == nil && !onMain && revision != found.HubCommit(): // An alias may name a revision itself.
		return found, missing(origin.RevisionNotFound,
			"%s has no revision %.100s here; it is neither current at the source, nor cached", name, revision)
	}
	if absent {
		return found, noSuchRepo(name)
	}
	return found, err
}
