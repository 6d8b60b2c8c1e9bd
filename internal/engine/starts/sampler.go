package starts

import (
	"context"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

const (
	sampleEvery = 10 * time.Millisecond
	// quietSampleEvery is for when every start is quiet, as while an engine imports or compiles.
	quietSampleEvery = 100 * time.Millisecond
)

// Run samples the running starts until ctx ends. With none, it takes no time.
func (rec *Recorder) Run(ctx context.Context) {
	for {
		var due <-chan time.Time
		if pause := rec.sampleAll(); pause > 0 {
			due = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return
		case <-due:
		case <-rec.wake:
			time.Sleep(time.Millisecond) // A burst of opens gets one sample.
		}
	}
}

// sampleAll gives the pause before the next sample, or 0 if no start is running.
func (rec *Recorder) sampleAll() time.Duration {
	rec.mu.Lock()
	all := slices.Collect(maps.Values(rec.running))
	rec.mu.Unlock()
	if len(all) == 0 {
		return 0
	}
	pause := quietSampleEvery
	for _, s := range all {
		if isQuiet := rec.sample(s); !isQuiet {
			pause = sampleEvery
		}
	}
	return pause
}

func (rec *Recorder) sample(s *running) (isQuiet bool) {
	rec.mu.Lock()
	opened := s.wholeShards
	s.wholeShards = nil
	rec.mu.Unlock()

	now := time.Now()
	glimpse := rec.node.Glimpse(s.revision)
	since, isAtDisk := s.pages.look(rec.node, opened, now)

	rec.mu.Lock()
	defer rec.mu.Unlock()
	if isAtDisk && !glimpse.Waiting {
		s.spend(api.CauseDisk, since, now)
	}
	s.observe(glimpse, s.sampledAt, now)
	s.sampledAt = now
	if s.isOver(now) {
		rec.endLocked(s)
	}
	return s.isQuiet(now)
}
