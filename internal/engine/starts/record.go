package starts

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/kvfile"
)

// The most that is remembered.
const (
	MaxStarts    = 512
	maxEvictions = 4096
)

const (
	startPrefix    = "start/"   // Then its number, which rises.
	evictionPrefix = "evicted/" // Then MODEL@REVISION.
)

// A record has the starts that have ended, and the evictions that no start has met yet.
type record struct {
	file      *kvfile.Lazy
	starts    []numbered // The oldest first.
	next      uint64
	evictions map[string]api.Eviction
}

type numbered struct {
	number uint64
	api.Start
}

func startKey(number uint64) string { return fmt.Sprint(startPrefix, number) }

func openRecord(path string, log *slog.Logger) (*record, error) {
	file, saved, err := kvfile.OpenLazy(path, log)
	if err != nil {
		return nil, err
	}
	r := &record{file: file, evictions: map[string]api.Eviction{}}
	for key, value := range saved {
		if err := r.restore(key, value); err != nil {
			log.Warn("a start's record cannot be read, and is dropped", "cause", err)
			file.Set(key, nil)
		}
	}
	slices.SortFunc(r.starts, func(a, b numbered) int { return cmp.Compare(a.number, b.number) })
	return r, nil
}

func (r *record) restore(key string, value []byte) error {
	if revision, isEviction := strings.CutPrefix(key, evictionPrefix); isEviction {
		var e api.Eviction
		err := json.Unmarshal(value, &e)
		if err == nil {
			r.evictions[revision] = e
		}
		return err
	}
	number, err := strconv.ParseUint(strings.TrimPrefix(key, startPrefix), 10, 64)
	if err != nil {
		return err
	}
	s := numbered{number: number}
	if err := json.Unmarshal(value, &s.Start); err != nil {
		return err
	}
	r.starts = append(r.starts, s)
	r.next = max(r.next, number+1)
	return nil
}

func (r *record) addStart(s api.Start) {
	r.starts = append(r.starts, numbered{r.next, s})
	r.file.Set(startKey(r.next), s)
	r.next++
	for len(r.starts) > MaxStarts {
		r.file.Set(startKey(r.starts[0].number), nil)
		r.starts = r.starts[1:]
	}
}

// addEviction forgets the older half of them when there are too many, so that few evictions pay for a sort.
func (r *record) addEviction(revision string, e api.Eviction) {
	r.evictions[revision] = e
	r.file.Set(evictionPrefix+revision, e)
	if len(r.evictions) <= maxEvictions {
		return
	}
	byAge := slices.SortedFunc(maps.Keys(r.evictions), func(a, b string) int { return r.evictions[a].At.Compare(r.evictions[b].At) })
	for _, old := range byAge[:maxEvictions/2] {
		r.takeEviction(old)
	}
}

func (r *record) takeEviction(revision string) *api.Eviction {
	e, wasEvicted := r.evictions[revision]
	if !wasEvicted {
		return nil
	}
	delete(r.evictions, revision)
	r.file.Set(evictionPrefix+revision, nil)
	return &e
}
