package service

// What is asked often about all models is worked out once for each generation of the store.

import (
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/store"
)

// estimateFor is how long the names in a summary may serve to guess the length of a list.
const estimateFor = 10 * time.Second

// A summary never changes, so its callers share it.
type summary struct {
	generation uint64
	made       time.Time
	names      []string // Of all models, sorted.
	pinned     []string
	fetching   []store.Model
}

type summaries struct {
	mu     sync.Mutex // Held to make one, so that a crowd makes it once. Guards latest.
	latest *summary
}

// summary gives that of the store now, or one that is at most maxAge old.
func (s *Service) summary(maxAge time.Duration) *summary {
	asked := time.Now()
	s.summaries.mu.Lock()
	defer s.summaries.mu.Unlock()
	generation := s.store.Generation()
	if latest := s.summaries.latest; latest != nil {
		if latest.generation == generation || asked.Sub(latest.made) < maxAge {
			return latest
		}
	}
	next := &summary{generation: generation, made: time.Now()}
	models := s.store.Models()
	next.names = make([]string, len(models))
	for i, m := range models {
		next.names[i] = m.Name
		if m.Pinned {
			next.pinned = append(next.pinned, m.Name)
		}
		if m.Fetching {
			next.fetching = append(next.fetching, m)
		}
	}
	s.summaries.latest = next
	return next
}

// listCost is about what a list of the models inside a folder takes. The mount's root is "".
func (s *Service) listCost(folder string) int64 {
	names := s.summary(estimateFor).names
	if folder == "" {
		return modelCost * int64(len(names))
	}
	first, _ := slices.BinarySearch(names, folder+"/")
	end, _ := slices.BinarySearch(names, folder+"0") // The character after the slash.
	return modelCost * int64(end-first)
}
