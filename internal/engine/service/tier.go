package service

// A model's tier joins what the store has on disk to what is resident in memory.

import (
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

// A residency is the arenas that could be attached to at one moment. An answer takes one
// for all of its rows.
type residency struct {
	names   []string // Of their models, oldest first.
	byModel map[string][]gpuload.Resident
}

func (s *Service) residency() residency { return residencyOf(s.memory.Residents()) }

func residencyOf(residents []gpuload.Resident) residency {
	in := residency{byModel: map[string][]gpuload.Resident{}}
	for _, r := range residents {
		if r.Loading || r.Condemned {
			continue
		}
		if in.byModel[r.Model] == nil {
			in.names = append(in.names, r.Model)
		}
		in.byModel[r.Model] = append(in.byModel[r.Model], r)
	}
	return in
}

// residencyOfOne has only one model's arenas.
func residencyOfOne(residents []gpuload.Resident, name string) residency {
	var own []gpuload.Resident
	for _, r := range residents {
		if r.Model == name {
			own = append(own, r)
		}
	}
	return residencyOf(own)
}

// tierOf gives the best tier that holds a checkpoint.
func (in residency) tierOf(m store.Model) api.Tier {
	tier := api.TierNone
	if m.Complete {
		tier = api.TierDisk
	} else if m.CachedBytes > 0 {
		tier = api.TierPartial
	}
	for _, r := range in.byModel[m.Name] {
		sameDigest := r.Content != "" && r.Content == m.Digest
		sameWeights := r.Revision == m.Revision || sameDigest
		sameCheckpoint := r.Checkpoint == "" || r.Checkpoint == m.Checkpoint
		if !sameWeights || !sameCheckpoint {
			continue
		}
		if r.Device != gpuload.Host {
			return api.TierGPU
		}
		tier = api.TierMemory
	}
	return tier
}

// besides gives the models that are resident, and whose files have left the cache.
func (in residency) besides(cached []store.Model) (others []store.Model) {
	listed := map[string]bool{}
	for _, m := range cached {
		if in.byModel[m.Name] != nil {
			listed[m.Name] = true
		}
	}
	for _, name := range in.names {
		if !listed[name] {
			r := in.byModel[name][0]
			others = append(others, store.Model{Name: name, Revision: r.Revision, Checkpoint: r.Checkpoint, TotalBytes: r.Bytes})
		}
	}
	return others
}

// describe is row, for an answer that has only one.
func (s *Service) describe(m store.Model) api.Model {
	return s.row(residencyOfOne(s.memory.Residents(), m.Name), m)
}

// row gives a model as callers see it.
func (s *Service) row(in residency, m store.Model) api.Model {
	var weightsOpened time.Time
	if m.WeightsOpened != 0 {
		weightsOpened = time.Unix(0, m.WeightsOpened)
	}
	return api.Model{
		Model: m.Name, Revision: m.Revision, Checkpoint: m.Checkpoint, Tenant: shownTenant(s.opts.Tenants().Owner(m.Name).Name),
		Tier: in.tierOf(m), TotalBytes: m.TotalBytes, CachedBytes: m.CachedBytes, Missing: m.Missing,
		Pinned: m.Pinned, Volumes: m.Volumes, OpenFiles: m.OpenFiles, Fetching: m.Fetching, Outdated: m.Outdated, LastUsed: m.LastUsed,
		Chosen: m.Chosen, WeightsOpened: weightsOpened,
	}
}

// shownTenant leaves the default tenant out.
func shownTenant(name string) string {
	if name == tenant.Default.Name {
		return ""
	}
	return name
}
