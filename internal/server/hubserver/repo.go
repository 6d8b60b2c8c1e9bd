package hubserver

import (
	"cmp"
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

func (m repo) commit() string { return cmp.Or(m.Commit(), m.Revision) }

// find gives the repo that a call names, if its caller may read that.
func (s *Server) find(ctx context.Context, c call) (repo, error) {
	name := s.place(c.repo)
	notFound := missing(origin.RepoNotFound, "there is no model %s that this token may read", name)
	if !access.Caller(ctx).May(tenant.Reader, name) {
		return repo{}, notFound
	}
	lookUp := func(name string) (m repo, absent bool, err error) {
		snapshot, err := s.store.Snapshot(ctx, name)
		_, absent = errors.AsType[*refusal.Error](err)
		return repo{snapshot, c.repo, s}, absent, err
	}
	onMain := c.revision == "main"
	atRevision := name + "@" + strings.ReplaceAll(c.revision, "/", "%2F")
	if !onMain {
		m, absent, err := lookUp(atRevision)
		if !absent {
			return m, err
		}
	}
	m, absent, err := lookUp(name)
	switch {
	case absent && onMain && !strings.Contains(c.repo, "/"): // On a Hub, one with no organisation.
		m, absent, err = lookUp(atRevision)
	case err == nil && !onMain && c.revision != m.commit(): // An alias may name a revision itself.
		return m, missing(origin.RevisionNotFound,
			"%s has no revision %.100s here; it is neither current at the source, nor cached", name, c.revision)
	}
	if absent {
		return m, notFound
	}
	return m, err
}
