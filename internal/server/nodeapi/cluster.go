package nodeapi

// What the cluster's side of a daemon needs of the store.

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/httpjson"
)

// These keep a report within its size limit. The models with the most cached bytes count.
const (
	maxHoldings        = 5000
	maxCheckpointBytes = 4 << 20
	checkpointOverhead = 300 // About what one takes in JSON, besides its names.
)

// Report adds the revisions known here to a report, and the bytes still to be fetched.
func (s *Server) Report(r *api.Report) {
	holdings := s.Store.Holdings()
	known := make([]store.Model, len(holdings))
	for i, h := range holdings {
		known[i] = h.Model
	}
	for _, m := range s.withResidents(known)[len(known):] {
		holdings = append(holdings, store.Holding{Held: store.Held{Model: m}})
	}
	slices.SortStableFunc(holdings, func(a, b store.Holding) int { return cmp.Compare(b.CachedBytes, a.CachedBytes) })

	r.Models = []api.Holding{}
	room := maxCheckpointBytes
	for _, h := range holdings {
		r.QueuedBytes += queuedBytes(h)
		if len(r.Models) == maxHoldings {
			continue
		}
		r.Models = append(r.Models, s.wireHeld(h.Held))
		for _, c := range h.Checkpoints {
			room -= checkpointOverhead + len(c.Name) + len(c.Checkpoint) + len(strings.Join(c.Sets, `","`))
			if room > 0 {
				row := api.HeldCheckpoint{Holding: s.wireHeld(c), Sets: c.Sets}
				row.Confirmed = time.Time{} // The revision's own says it.
				r.Checkpoints = append(r.Checkpoints, row)
			}
		}
	}
}

// queuedBytes counts what is still to be fetched of a revision's checkpoints.
func queuedBytes(h store.Holding) (queued int64) {
	if h.Fetching {
		return h.TotalBytes - h.CachedBytes
	}
	for _, c := range h.Checkpoints {
		if c.Fetching {
			queued += c.TotalBytes - c.CachedBytes
		}
	}
	return queued
}

func (s *Server) wireHeld(h store.Held) api.Holding {
	return api.Holding{
		Model: h.Name, Revision: h.Revision, Tier: s.tierOf(h.Model), TotalBytes: h.TotalBytes, CachedBytes: h.CachedBytes,
		Fetching: h.Fetching, Confirmed: h.Confirmed, Checkpoint: h.Checkpoint, Weights: h.Digest,
	}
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
