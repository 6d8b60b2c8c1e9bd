package evict

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func randomCandidate(rng *rand.Rand, name string, now time.Time) Candidate {
	return Candidate{
		Name: name, Bytes: 1, Priority: rng.IntN(3), Starts: rng.IntN(4), Outdated: rng.IntN(5) == 0,
		LastUsed: now.Add(-time.Duration(rng.IntN(48)) * time.Hour),
	}
}

func TestAQueueHasTheOrderOfVictims(t *testing.T) {
	now := time.Unix(1e9, 0)
	for seed := range uint64(50) {
		rng := rand.New(rand.NewPCG(seed, 0))
		queue, queued := NewQueue[string](), map[string]Candidate{}
		for range 100 {
			name := fmt.Sprint(rng.IntN(40))
			if rng.IntN(4) == 0 {
				queue.Delete(name)
				delete(queued, name)
				continue
			}
			c := randomCandidate(rng, name, now)
			queue.Put(name, fmt.Sprint("tenant", c.Priority), c)
			c.Loading = rng.IntN(6) == 0
			queued[name] = c
		}

		spared := int(seed % 4)
		others := slices.DeleteFunc(slices.Collect(maps.Values(queued)), func(c Candidate) bool { return c.Priority == spared })
		want, _ := Victims(others, int64(len(others)), now)
		cursor := Cursor[string]{
			Now:     now,
			Spares:  func(tenant string) bool { return tenant == fmt.Sprint("tenant", spared) },
			Loading: func(name string) bool { return queued[name].Loading },
		}
		for i, victim := range want {
			got, _ := cursor.Next(queue)
			if got != victim.Name {
				t.Fatalf("seed %d: victim %d is %+v; want %+v", seed, i, queued[got], victim)
			}
			if rng.IntN(2) == 0 {
				queue.Delete(got)
			}
		}
		if extra, ok := cursor.Next(queue); ok {
			t.Fatalf("seed %d: %s comes after the last victim", seed, extra)
		}
	}
}
