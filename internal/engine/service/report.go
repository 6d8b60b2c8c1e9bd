package service

// What a node tells the hint service.

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
	"stoke.dev/stoke/internal/engine/store"
)

// These keep a report within its size limit. The models with the most cached bytes count.
const (
	maxHoldings        = 5000
	maxStartRows       = 256 // Of start caches, and of measured starts.
	maxCheckpointBytes = 4 << 20
	checkpointOverhead = 300 // About what one takes in JSON, besides its names.
)

// Changed has a value when Holdings may differ, progress aside. It is for one receiver.
func (s *Service) Changed() <-chan struct{} { return s.store.Changed() }

// Generation changes whenever Holdings may have. The memory tiers count too, since they notify the store.
func (s *Service) Generation() uint64 { return s.store.Generation() }

// Report gives the part of a report that costs the same however many models there are.
func (s *Service) Report() api.Report {
	r := s.opts.Daemon.Report()
	r.RoomBytes = s.store.Room()
	r.Speeds.Disk = s.store.DiskSpeed()
	r.GPUs = s.gpus(s.memory.Residents())
	return r
}

// Holdings gives the rest: the revisions that are known here, their checkpoints, start caches and queued bytes.
func (s *Service) Holdings() api.Report {
	r := api.Report{Models: []api.Holding{}, Tasks: s.tasks.snapshot()} // First, so that the rest shows what they have done.
	in := s.residency()
	caches, starts := s.store.StartCaches()
	r.StartCaches = caches[:min(len(caches), maxStartRows)]
	r.Choices = s.store.FleetChoices()
	r.ChoicesDigest = choice.Digest(r.Choices)
	r.Draining = s.store.IsDraining()
	r.EngineStarts = starts[:min(len(starts), maxStartRows)]
	room := maxCheckpointBytes
	for _, h := range s.holdings(in) {
		r.QueuedBytes += queuedBytes(h)
		if len(r.Models) == maxHoldings {
			continue
		}
		r.Models = append(r.Models, holdingRow(in, h.Held))
		for _, c := range h.Checkpoints {
			room -= checkpointOverhead + len(c.Name) + len(c.Checkpoint) + len(strings.Join(c.Sets, `","`))
			if room > 0 {
				row := api.HeldCheckpoint{Holding: holdingRow(in, c), Sets: c.Sets}
				row.Confirmed = time.Time{} // The revision's own says it.
				r.Checkpoints = append(r.Checkpoints, row)
			}
		}
	}
	return r
}

func (s *Service) reportedStartCaches() []api.StartCache {
	caches, _ := s.store.StartCaches()
	return caches[:min(len(caches), maxStartRows)]
}

// holdings gives the revisions on disk or in memory, those with the most cached bytes first.
func (s *Service) holdings(in residency) []store.Holding {
	holdings := s.store.Holdings()
	var alsoResident []store.Model
	for _, h := range holdings {
		if in.byModel[h.Name] != nil {
			alsoResident = append(alsoResident, h.Model)
		}
	}
	for _, m := range in.besides(alsoResident) {
		holdings = append(holdings, store.Holding{Held: store.Held{Model: m}})
	}
	slices.SortStableFunc(holdings, func(a, b store.Holding) int { return cmp.Compare(b.CachedBytes, a.CachedBytes) })
	return holdings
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

func holdingRow(in residency, h store.Held) api.Holding {
	return api.Holding{
		Model: h.Name, Revision: h.Revision, Tier: in.tierOf(h.Model), TotalBytes: h.TotalBytes, CachedBytes: h.CachedBytes,
		Fetching: h.Fetching, Confirmed: h.Confirmed, Checkpoint: h.Checkpoint, Weights: h.Digest,
	}
}
