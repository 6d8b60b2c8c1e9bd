package store

// What `ls --all` says of the cache: who takes each byte.

import (
	"cmp"
	"iter"
	"slices"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
)

// Contents is all that takes room in the cache.
type Contents struct {
	Models      []Stored
	StartCaches []api.StoredStartCache
	OtherBytes  int64
}

// A Stored is one checkpoint of one revision.
type Stored struct {
	Model
	DiskBytes int64
	Exact     string // The path that always means it,
	All       bool   // with --all.
}

// A tally counts each blob's disk once.
type tally struct {
	cache   *cache.Cache
	counted map[cache.ID]bool
	total   int64
}

func (t *tally) take(files iter.Seq[revision.File]) (bytes int64) {
	for f := range files {
		disk := t.cache.Info(f.ID).DiskBytes
		if disk > 0 && !t.counted[f.ID] {
			t.counted[f.ID] = true
			bytes += disk
		}
	}
	t.total += bytes
	return bytes
}

// Contents puts a file that several revisions have down to a current one, and among those to the innermost.
func (s *Store) Contents() (all Contents) {
	revisions := s.revisions.Under("")
	slices.Reverse(revisions)
	var current, outdated []*revision.Revision
	for _, r := range revisions {
		if r.History().Outdated {
			outdated = append(outdated, r)
		} else {
			current = append(current, r)
		}
	}
	disk := &tally{cache: s.cache, counted: map[cache.ID]bool{}}
	for _, r := range slices.Concat(current, outdated) {
		if r.StartCache == nil {
			all.Models = append(all.Models, s.storedOf(r, disk)...)
		} else if bytes := disk.take(r.All()); bytes > 0 {
			history := r.History()
			all.StartCaches = append(all.StartCaches, api.StoredStartCache{
				StartCache: *r.StartCache, DiskBytes: bytes, Usable: s.isUsable(r), Restores: history.Starts, LastUsed: history.LastUsed,
			})
		}
	}
	all.OtherBytes = max(0, s.cache.Usage().Used-disk.total)
	slices.SortStableFunc(all.Models, func(a, b Stored) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(all.StartCaches, func(a, b api.StoredStartCache) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), b.LastUsed.Compare(a.LastUsed))
	})
	return all
}

// storedOf gives a revision's selected checkpoint, with the files that are no checkpoint's, and then its other checkpoints.
func (s *Store) storedOf(r *revision.Revision, disk *tally) []Stored {
	summary := r.Summary()
	rows := []Stored{s.stored(r, summary, disk)}
	if !summary.IsOnlyCheckpoint && !summary.Choice.All {
		rows = append(rows, s.otherCheckpoints(r, disk)...)
	}
	rows[0].DiskBytes += disk.take(r.All())
	if rows[0].DiskBytes == 0 && !s.isListed(r, rows[0].Model) {
		return rows[1:]
	}
	return rows
}

func (s *Store) stored(r *revision.Revision, summary *revision.Summary, disk *tally) Stored {
	return Stored{s.describeBy(r, summary), disk.take(summary.Files()), r.ExactPath(fileOf(r, summary)), summary.Choice.All}
}

// fileOf gives a file that names a checkpoint, if its revision has others. On another node the bare name may mean one of those.
func fileOf(r *revision.Revision, summary *revision.Summary) string {
	choice := summary.Choice
	if choice.File != "" || choice.All || summary.IsOnlyCheckpoint || len(r.Tree().Checkpoints) < 2 {
		return choice.File
	}
	return r.Tree().FileOf(r.Select(choice).Checkpoint)
}

func (s *Store) otherCheckpoints(r *revision.Revision, disk *tally) (rows []Stored) {
	tree := r.Tree()
	for _, c := range tree.Checkpoints {
		isUncounted := func(f model.File) bool { return !disk.counted[r.ID(f)] && s.cache.Info(r.ID(f)).DiskBytes > 0 }
		if len(rows) == maxHeld || !slices.ContainsFunc(c.Weights, isUncounted) {
			continue
		}
		if file := tree.FileOf(c); file != "" {
			summary := r.Summarize(model.Choice{File: file, Load: true})
			rows = append(rows, s.stored(r, summary, disk))
		}
	}
	return rows
}
