package nodeapi

// What the cluster's side of a daemon needs of the store.

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"slices"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/tenant"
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
	if name, err := s.path(model, true); err == nil {
		s.Store.Prefetch(name)
	}
}

// Hold gives the absolute path of a volume's revision, as store.HoldVolume does. Where
// there are tenants, the pod's namespace must be in one that may read the model.
func (s *Server) Hold(ctx context.Context, volume, namespace, model string) (string, error) {
	name, err := s.path(model, true)
	if err != nil {
		return "", err
	}
	mount, tenants := s.Status().Mount, s.Guard.Tenants()
	if mount.Mode == api.ModeNone {
		return "", httpjson.Errorf(http.StatusServiceUnavailable, "%s", mount.Reason)
	}
	refused := httpjson.Errorf(http.StatusForbidden, "pods in the namespace %q may not read %s; add the namespace to a tenant that may", namespace, name)
	pod, open := tenants.Namespace(namespace), len(tenants.Tenants) == 0
	if !open && s.allow(ctx, pod, tenant.Reader, name) != nil {
		return "", refused
	}
	path, err := s.Store.HoldVolume(ctx, volume, name)
	if err == nil && !open && !pod.May(tenant.Reader, path) { // The model's root has just moved.
		return "", errors.Join(refused, s.Release(volume))
	}
	return filepath.Join(mount.Path, path), translate(err)
}

// Release ends a volume's hold.
func (s *Server) Release(volume string) error { return s.Store.ReleaseVolume(volume) }

// Paths gives each model's path under the mount.
func (s *Server) Paths(models []string) (names []string, err error) {
	names = make([]string, len(models))
	for i, model := range models {
		if names[i], err = s.path(model, true); err != nil {
			return nil, err
		}
	}
	return names, nil
}
