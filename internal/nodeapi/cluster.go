package nodeapi

// What the cluster's side of a daemon needs of the store.

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"

	"stoke.dev/stoke/api"
)

// maxHoldings keeps a report within its size limit. The largest models count.
const maxHoldings = 5000

// Holdings lists the revisions known here, and counts the bytes still to be fetched.
func (s *Server) Holdings() (holdings []api.Holding, queued int64) {
	holdings = []api.Holding{}
	for _, m := range s.withResidents(s.Store.Known()) {
		holdings = append(holdings, api.Holding{
			Model: m.Name, Revision: m.Revision, Tier: s.tierOf(m), TotalBytes: m.TotalBytes, CachedBytes: m.CachedBytes,
			Fetching: m.Fetching, Confirmed: m.Confirmed,
		})
		if m.Fetching {
			queued += m.TotalBytes - m.CachedBytes
		}
	}
	if len(holdings) > maxHoldings {
		slices.SortStableFunc(holdings, func(a, b api.Holding) int { return cmp.Compare(b.CachedBytes, a.CachedBytes) })
	}
	return holdings[:min(len(holdings), maxHoldings)], queued
}

// Prefetch starts to pull a model that the hint service named.
func (s *Server) Prefetch(model string) {
	if name, err := s.name(model, true); err == nil {
		s.Store.Prefetch(name)
	}
}

// Hold gives the absolute path of a volume's revision, as store.HoldVolume does.
func (s *Server) Hold(ctx context.Context, volume, model string) (string, error) {
	name, err := s.name(model, true)
	if err != nil {
		return "", err
	}
	path, err := s.Store.HoldVolume(ctx, volume, name)
	return filepath.Join(s.Mounts[0], path), translate(err)
}

// Release ends a volume's hold.
func (s *Server) Release(volume string) error { return s.Store.ReleaseVolume(volume) }
