// Package starts says where the time of each recent start went.
//
// A start runs from a loader's first open, or from `stoke run`, to the last that is seen of it. While one
// lasts, a sampler asks what its readers wait for. The time in which they wait for nothing is the loader's.
package starts

import (
	"log/slog"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
)

// MaxRunning bounds the starts that are followed at once. Further ones are not recorded.
const MaxRunning = 256

// A Node is what the recorder needs of the store. It is called with no lock held.
type Node interface {
	Glimpse(*revision.Revision) Glimpse
	Cached(revision.File) int64 // Its bytes on the disk.
	// Residency gives a whole file's bytes in the page cache, and whether the disk is reading some.
	Residency(revision.File) (bytes int64, isReading bool, err error)
}

// A Recorder is safe for concurrent use.
type Recorder struct {
	node Node
	wake chan struct{}

	mu      sync.Mutex // Guards the fields below, and each running start.
	running map[*revision.Revision]*running
	record  *record
}

// A running start is one that has not been recorded yet.
type running struct {
	*start
	revision               *revision.Revision
	originBytes, peerBytes int64 // The revision's totals when it began.
	sampledAt              time.Time
	wholeShards            []revision.File // Opened since the last sample.
	pages                  pageWatch
}

// Open reads the record at path.
func Open(path string, node Node, log *slog.Logger) (*Recorder, error) {
	record, err := openRecord(path, log)
	if err != nil {
		return nil, err
	}
	return &Recorder{node: node, wake: make(chan struct{}, 1), running: map[*revision.Revision]*running{}, record: record}, nil
}

// joinLocked gives the revision's start, which begins now if it has none.
func (rec *Recorder) joinLocked(r *revision.Revision, now time.Time) *running {
	if s := rec.running[r]; s != nil {
		return s
	}
	s := &running{
		start: newStart(r.Name, r.Revision, now), revision: r, sampledAt: now,
		originBytes: r.Traffic.OriginBytes.Load(), peerBytes: r.Traffic.PeerBytes.Load(),
	}
	if len(rec.running) < MaxRunning {
		rec.running[r] = s
	}
	return s
}

func (rec *Recorder) wakeSampler() {
	select {
	case rec.wake <- struct{}{}:
	default:
	}
}

func (rec *Recorder) endLocked(s *running) {
	if rec.running[s.revision] != s {
		return
	}
	delete(rec.running, s.revision)
	if s.isLoad {
		rec.record.addStart(s.describe())
	}
}

func (s *running) describe() api.Start {
	row := s.start.describe()
	row.OriginBytes = s.revision.Traffic.OriginBytes.Load() - s.originBytes
	row.PeerBytes = s.revision.Traffic.PeerBytes.Load() - s.peerBytes
	return row
}

func (rec *Recorder) tierOf(r *revision.Revision, files []model.File) api.Tier {
	var cached, total int64
	for _, f := range files {
		cached += rec.node.Cached(r.File(f))
		total += f.Size
	}
	switch cached {
	case total:
		return api.TierDisk
	case 0:
		return api.TierNone
	}
	return api.TierPartial
}

// setTierLocked says where a start found its weights. An eviction explains only the first start after it.
func (rec *Recorder) setTierLocked(s *running, tier api.Tier) {
	if s.row.Tier != "" {
		return
	}
	s.row.Tier = tier
	if eviction := rec.record.takeEviction(s.revision.Key()); tier != api.TierDisk {
		s.row.Evicted = eviction
	}
}

// An Opening is a reader's open of a file.
type Opening struct {
	File    revision.File
	By      *api.Reader   // Nil if it is not known.
	Listing time.Duration // What it has taken to find the file's model at the source.
}

// An OpenFile is part of a start until Close.
type OpenFile struct {
	rec        *Recorder
	start      *running
	isProgress bool
}

// Opened comes before anything is fetched for the open.
func (rec *Recorder) Opened(o Opening) OpenFile {
	f, r := o.File, o.File.Revision
	isWeights := f.MeansLoad()
	isWhole := isWeights && rec.node.Cached(f) == f.Size
	var checkpoint model.Checkpoint
	var tier api.Tier
	if isWeights && rec.mayBeFirst(f) {
		var isKnown bool
		checkpoint, isKnown = r.Tree().Containing(f.Path)
		if !isKnown {
			checkpoint.Weights = []model.File{f.File}
		}
		tier = rec.tierOf(r, checkpoint.Weights)
	}

	defer rec.wakeSampler()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	now := time.Now()
	if last := rec.running[r]; last != nil && isWeights && last.isFollowedBy(o.By, f.Path, now) {
		rec.endLocked(last)
	}
	asked := now.Add(-o.Listing)
	s := rec.joinLocked(r, asked)
	if o.Listing >= sampleEvery {
		s.spend(api.CauseSource, asked, now)
	}
	isProgress := s.open(f.Path, now)
	if tier != "" && !s.isLoad {
		s.reachWeights(checkpoint.Name, pathsOf(checkpoint.Weights))
		rec.setTierLocked(s, tier)
	}
	if isWeights {
		s.addReader(o.By)
	}
	if isWhole && isProgress {
		s.wholeShards = append(s.wholeShards, f)
	}
	return OpenFile{rec, s, isProgress}
}

// mayBeFirst spares a look at every shard for the open of each.
func (rec *Recorder) mayBeFirst(f revision.File) bool {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	s := rec.running[f.Revision]
	return s == nil || !s.isLoad || s.opened[f.Path]
}

func pathsOf(files []model.File) (paths []string) {
	for _, f := range files {
		paths = append(paths, f.Path)
	}
	return paths
}

// Failed counts a read that has failed. The zero OpenFile ignores it, and Close.
func (f OpenFile) Failed() {
	if f.rec == nil {
		return
	}
	f.rec.mu.Lock()
	defer f.rec.mu.Unlock()
	f.start.row.FailedReads++
	f.start.touch(time.Now())
}

// Close follows the file's close.
func (f OpenFile) Close() {
	if f.rec == nil {
		return
	}
	f.rec.mu.Lock()
	defer f.rec.mu.Unlock()
	f.start.openFiles--
	if f.isProgress {
		f.start.touch(time.Now())
	}
}

// Declare begins a start with its engine, which is to load these weights. Call end once: when that is ready, or will say no more.
func (rec *Recorder) Declare(r *revision.Revision, weights []model.File) (end func(isReady bool)) {
	tier := rec.tierOf(r, weights)
	defer rec.wakeSampler()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	now := time.Now()
	if last := rec.running[r]; last != nil && !last.takesEngine(now) {
		rec.endLocked(last)
	}
	s := rec.joinLocked(r, now)
	s.engines++
	s.isDeclared = true
	if len(weights) > 0 {
		rec.setTierLocked(s, tier)
	}
	return func(isReady bool) {
		rec.mu.Lock()
		defer rec.mu.Unlock()
		s.engines--
		if isReady {
			s.touch(time.Now())
		}
		if s.engines == 0 && isReady {
			rec.endLocked(s)
		}
	}
}

// An Attach is a lease of an arena.
type Attach struct {
	Model, Revision, Checkpoint string
	Asked                       time.Time
	By                          *api.Reader
	Tier                        api.Tier // Empty if the arena had to be loaded, which has opened its files.
}

// Attached follows an attach. r is nil if the revision's files have been forgotten.
func (rec *Recorder) Attached(r *revision.Revision, a Attach) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	s := rec.running[r]
	isWarm := a.Tier != ""
	isPartOfIt := s != nil && (!isWarm || !s.isLoad)
	if !isPartOfIt && !isWarm {
		return
	}
	if !isPartOfIt {
		s = &running{start: newStart(a.Model, a.Revision, a.Asked)}
	}
	s.touch(time.Now())
	s.addReader(a.By)
	if isWarm {
		s.reachWeights(a.Checkpoint, nil)
		s.row.Tier = a.Tier
		s.row.Evicted = nil
	}
	switch {
	case !isPartOfIt:
		rec.record.addStart(s.start.describe())
	case s.engines == 0 && s.openFiles == 0:
		rec.endLocked(s)
	}
}

// Evicted notes why a revision's bytes have just gone.
func (rec *Recorder) Evicted(r *revision.Revision, e api.Eviction) {
	if r.StartCache != nil {
		return
	}
	rec.mu.Lock()
	defer rec.mu.Unlock()
	e.At = time.Now()
	rec.record.addEviction(r.Key(), e)
	if s := rec.running[r]; s != nil && s.engines == 0 && s.openFiles == 0 {
		rec.endLocked(s)
	}
}

// List gives the starts, the latest first.
func (rec *Recorder) List() []api.Start {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rows := make([]api.Start, 0, len(rec.record.starts)+len(rec.running))
	for _, s := range rec.record.starts {
		rows = append(rows, s.Start)
	}
	for _, s := range rec.running {
		if s.isLoad {
			row := s.describe()
			row.Running = true
			rows = append(rows, row)
		}
	}
	slices.SortStableFunc(rows, func(a, b api.Start) int { return b.Began.Compare(a.Began) })
	return rows
}

// Close records the starts that are running as they are. Run must have returned.
func (rec *Recorder) Close() error {
	rec.mu.Lock()
	for _, s := range rec.running {
		rec.endLocked(s)
	}
	rec.mu.Unlock()
	return rec.record.file.Close()
}
