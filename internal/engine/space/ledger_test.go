package space

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"stoke.dev/stoke/cache"
)

// A plain is the same state with no running totals.
type plain struct {
	disk     map[cache.ID]int64
	ids      map[int][]cache.ID
	tenant   map[int]string
	reserved map[int]map[cache.ID]int64
}

const blobCount = 12

func idOf(i int) cache.ID { return cache.ID(fmt.Sprint(i)) }

func wholeOf(id cache.ID) int64 { return 100 + int64(id[0]) }

func (p plain) kept(id cache.ID) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(p.reserved)), func(r map[cache.ID]int64) bool { return r[id] > 0 })
}

// totals counts the blobs of the revisions that pass, or with nil all blobs.
func (p plain) totals(passes func(revision int) bool) (t Totals) {
	for i := range blobCount {
		id, counts := idOf(i), passes == nil
		for revision, ids := range p.ids {
			counts = counts || passes(revision) && slices.Contains(ids, id)
		}
		if counts {
			t.Disk += p.disk[id]
		}
		if counts && p.kept(id) {
			t.Reserved += wholeOf(id)
			t.KeptDisk += p.disk[id]
		}
	}
	return t
}

func step(rng *rand.Rand, l *ledger[int], p plain) {
	key := rng.IntN(5)
	ids := make([]cache.ID, rng.IntN(4))
	for i := range ids {
		ids[i] = idOf(rng.IntN(blobCount))
	}
	switch rng.IntN(5) {
	case 0:
		p.ids[key], p.tenant[key] = ids, []string{"a", "b"}[rng.IntN(2)]
		l.add(key, p.tenant[key], ids)
	case 1:
		delete(p.ids, key)
		l.remove(key)
	case 2:
		l.release(p.reserved[key])
		p.reserved[key] = map[cache.ID]int64{}
		for _, id := range ids {
			p.reserved[key][id] = wholeOf(id)
		}
		l.reserve(p.reserved[key])
	default:
		id := idOf(rng.IntN(blobCount))
		p.disk[id] = rng.Int64N(3) * 40
		l.resize(id, p.disk[id])
	}
}

func TestRunningTotalsEqualARecount(t *testing.T) {
	for seed := range uint64(20) {
		rng := rand.New(rand.NewPCG(seed, 0))
		told, believedLoose := map[int]bool{}, map[int]bool{}
		l := newLedger(0, func(key int) { told[key] = true })
		p := plain{map[cache.ID]int64{}, map[int][]cache.ID{}, map[int]string{}, map[int]map[cache.ID]int64{}}
		for n := range 200 {
			step(rng, l, p)
			expect := func(what string, got, want any) {
				if fmt.Sprint(got) != fmt.Sprint(want) {
					t.Fatalf("seed %d, step %d: %s is %v; want %v", seed, n, what, got, want)
				}
			}
			expect("the node's", l.all, p.totals(nil))
			for _, name := range []string{"a", "b"} {
				expect(name, *l.tenant(name), p.totals(func(revision int) bool { return p.tenant[revision] == name }))
			}
			for key := range told {
				believedLoose[key] = l.hasLoose(key)
			}
			clear(told)
			for key := range 5 {
				own := p.totals(func(revision int) bool { return revision == key })
				expect("a revision's disk", l.disk(key), own.Disk)
				expect("its loose bytes", diskOf(l.looseBlobs(key)), own.Disk-own.KeptDisk)
				expect("what its owner was told", believedLoose[key], own.Disk > own.KeptDisk)
			}
			all, owned := p.totals(nil), p.totals(func(int) bool { return true })
			expect("the orphans", diskOf(l.looseOrphans()), all.Disk-all.KeptDisk-owned.Disk+owned.KeptDisk)
		}
	}
}

func diskOf(blobs []looseBlob[int]) (sum int64) {
	for _, b := range blobs {
		sum += b.disk
	}
	return sum
}
