package e2e

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/engine/load"
)

var loadsRelease = flag.String("loads-release", "", "a released commit for TestALoadGetsOneRevisionOrAnError to run in place of today's")

// Whole loads of sharded models, by mount and by attach, meet overwrites, damaged transfers,
// evictions and restarts between their shards. Each gets one revision, or an error that the
// history explains, and none gets bytes that the daemon had condemned before it asked.
//
// A seed fixes every action: replay one with -run 'OneRevisionOrAnError/seed=N$'.
func TestALoadGetsOneRevisionOrAnError(t *testing.T) {
	t.Parallel()
	var loads, whole, afterVerdict atomic.Int64
	t.Cleanup(func() {
		t.Logf("%d of %d loads got one revision; %d shards were read after a verdict", whole.Load(), loads.Load(), afterVerdict.Load())
		provesLittle := 2*whole.Load() < loads.Load() || afterVerdict.Load() == 0
		if provesLittle && !t.Failed() {
			t.Error("that is too few to prove anything")
		}
	})
	for seed := range uint64(4 * *effort) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			w := newLoadWorld(t, seed)
			for round := range 12 {
				w.round(w.models[round%len(w.models)])
			}
			loads.Add(w.loads)
			whole.Add(w.wholeLoads)
			afterVerdict.Add(w.readsAfterVerdict)
		})
	}
}

type shardedModel struct {
	name       string
	revisions  []*modelRevision
	oldest     int       // The revision of its last whole load by mount. A later load wants no earlier one.
	lastUsed   time.Time // When its last load ended.
	unfinished bool      // The daemon may take that load to be between shards still.
}

func (m *shardedModel) latest() *modelRevision { return m.revisions[len(m.revisions)-1] }

// A loadWorld is a node behind a keeper, its source, and all that has happened to them.
type loadWorld struct {
	*node
	rng      *rand.Rand // Only the plan draws from it, never an outcome, so that a seed replays.
	source   *shardSource
	models   []*shardedModel
	began    time.Time
	started  time.Time // When the daemon last did.
	verdicts int       // How many of this daemon's have been read from its log.
	history  []string

	loads, wholeLoads, readsAfterVerdict int64
}

func newLoadWorld(t *testing.T, seed uint64) *loadWorld {
	w := &loadWorld{rng: rand.New(rand.NewPCG(seed, 0)), source: newShardSource(t), began: time.Now()}
	for i := range 4 {
		name := fmt.Sprint("org/m", i)
		w.models = append(w.models, &shardedModel{name: name, revisions: []*modelRevision{w.source.commit(name, 0)}})
	}
	flags := []string{
		"--cache-size", "72MiB", // Three revisions.
		"--passthrough", []string{"off", "auto"}[seed%2],
		"--metadata-ttl", []string{"0", "1h"}[w.rng.IntN(2)],
	}
	if seed/2%2 == 0 {
		flags = append(flags, "--prefetch", "off")
	}
	w.node = hubNode(t, w.source.Hub, flags...)
	if *loadsRelease != "" {
		w.binary = releasedStoke(t, *loadsRelease)
	}
	t.Cleanup(func() {
		w.source.openGate()
		if t.Failed() {
			t.Logf("the history:\n%s", strings.Join(w.history, "\n"))
		}
	})
	w.note("serve %s", strings.Join(flags, " "))
	w.keep()
	w.start()
	return w
}

func (w *loadWorld) note(format string, args ...any) {
	w.history = append(w.history, fmt.Sprintf("%6.2fs ", time.Since(w.began).Seconds())+fmt.Sprintf(format, args...))
}

// An event is something that is done to a model or to the node.
type event struct {
	kind  string
	shard int // The one to damage.
	other int // The model to crowd the cache with.
}

// draw picks up to most events of these kinds.
func (w *loadWorld) draw(most int, kinds string) (events []event) {
	list := strings.Fields(kinds)
	for range w.rng.IntN(most + 1) {
		events = append(events, w.event(list[w.rng.IntN(len(list))]))
	}
	return events
}

func (w *loadWorld) event(kind string) event {
	return event{kind: kind, shard: w.rng.IntN(shardsPerModel), other: w.rng.IntN(len(w.models))}
}

// A loadPlan is all the choices of one load.
type loadPlan struct {
	attach   bool
	keepOpen bool                    // A loader of the mount keeps each shard open to the end.
	between  [shardsPerModel][]event // What happens before each shard but the first.
}

func (w *loadWorld) plan(most int) loadPlan {
	p := loadPlan{attach: w.rng.IntN(3) == 0, keepOpen: w.rng.IntN(4) == 0}
	for shard := 1; shard < shardsPerModel; shard++ {
		p.between[shard] = w.draw(most, "overwrite overwrite overwrite rewrite damage evict crowd pull stop kill kill")
	}
	return p
}

// round is one load among faults or, half of the time, two with a verdict between them.
func (w *loadWorld) round(m *shardedModel) {
	w.awaitIdle(m)
	began := time.Now()
	m.unfinished = false
	w.apply(m, nil, w.draw(2, "overwrite pull pull evict"))
	if w.rng.IntN(2) == 0 {
		w.load(m, w.plan(2), false)
	} else {
		w.loadDamagedAndAgain(m)
	}
	m.lastUsed = time.Now()
	m.unfinished = m.unfinished || time.Since(began) >= load.Gap
}

// loadDamagedAndAgain damages a transfer of one load, has a pull find that out, and loads again.
func (w *loadWorld) loadDamagedAndAgain(m *shardedModel) {
	w.apply(m, nil, []event{w.event("evict"), w.event("overwrite"), w.event("damage")})
	first := w.plan(w.rng.IntN(2))
	first.attach = w.rng.IntN(2) == 0
	w.load(m, first, false)

	w.pull(m)
	// A copy in RAM ends with its daemon, while the kernel's pages outlast it.
	if first.attach {
		w.apply(m, nil, w.draw(1, "kill crowd crowd"))
	} else {
		w.apply(m, nil, w.draw(2, "stop kill crowd"))
	}
	second := w.plan(0)
	if w.rng.IntN(4) > 0 { // Mostly it looks where the first has left its bytes.
		second.attach = first.attach
	}
	w.load(m, second, true)
}

// awaitIdle waits until the daemon counts a model's last load as over. A restart gives
// a load that is between shards its time again.
func (w *loadWorld) awaitIdle(m *shardedModel) {
	since := m.lastUsed
	if m.unfinished && w.started.After(since) {
		since = w.started
	}
	time.Sleep(time.Until(since.Add(load.Gap + 300*time.Millisecond)))
}

// A loading is what one load has met so far.
type loading struct {
	model     *shardedModel
	revision  *modelRevision // That of its first shard.
	follows   bool           // It began within load.Gap of the model's last load.
	evicted   bool           // Its model was evicted by name.
	restarted bool
	paused    bool // It took load.Gap or more from one shard to the next.
}

// apply makes events happen. l is the load under way, if any.
func (w *loadWorld) apply(m *shardedModel, l *loading, events []event) {
	if l == nil {
		l = &loading{}
	}
	for _, e := range events {
		switch e.kind {
		case "overwrite":
			w.overwrite(m)
		case "rewrite": // As a squashed history is.
			old := m.latest()
			w.overwrite(m)
			w.source.Squash(old.commit)
			old.squashed = true
			w.note("the source loses revision %d of %s", old.number, m.name)
		case "damage":
			if w.source.advance(m.latest().shards[e.shard], undamaged, armed) {
				w.note("the next transfer of shard %d of revision %d of %s will be damaged", e.shard, m.latest().number, m.name)
			}
		case "evict":
			if w.evict(m) {
				l.evicted = true
			}
		case "pull":
			w.pull(m)
		case "crowd":
			w.pull(w.models[e.other])
		case "stop", "kill":
			w.restart(e.kind)
			l.restarted = true
		}
	}
}

func (w *loadWorld) overwrite(m *shardedModel) {
	m.revisions = append(m.revisions, w.source.commit(m.name, len(m.revisions)))
	w.note("overwrite %s with revision %d", m.name, m.latest().number)
}

func (w *loadWorld) restart(how string) {
	w.readVerdicts()
	w.note("%s the daemon", how)
	if how == "kill" {
		w.kill()
	} else {
		w.stop()
	}
	w.verdicts = 0
	w.start()
	w.started = time.Now()
}

func hasStatus(err error, status int) bool {
	refusal, ok := errors.AsType[*api.Error](err)
	return ok && refusal.Status == status
}

func (w *loadWorld) evict(m *shardedModel) bool {
	_, err := w.Evict(w.t.Context(), m.name)
	w.note("evict %s: %v", m.name, err)
	if err != nil && !hasStatus(err, http.StatusConflict) {
		w.t.Fatalf("evict %s: %v", m.name, err)
	}
	if err == nil {
		w.noteRemoved(m.revisions...)
	}
	return err == nil
}

func (w *loadWorld) pull(m *shardedModel) {
	w.source.openGate()
	_, err := w.Pull(w.t.Context(), api.ModelRequest{Model: m.name}, nil)
	w.note("pull %s: %v", m.name, err)
	if hasStatus(err, http.StatusInsufficientStorage) {
		return
	}
	check(w.t, err)
	w.noteRemoved(m.latest())
}

// noteRemoved records that no damaged copy of these revisions is left on the disk.
func (w *loadWorld) noteRemoved(revisions ...*modelRevision) {
	w.readVerdicts()
	for _, revision := range revisions {
		for _, file := range revision.shards {
			w.source.advance(file, sent, removed)
		}
	}
}

// readVerdicts learns from the daemon's log what it has condemned.
func (w *loadWorld) readVerdicts() {
	var lines []string
	for line := range strings.Lines(w.process.Log()) {
		if strings.Contains(line, "checksum, and is discarded") && strings.HasSuffix(line, "\n") {
			lines = append(lines, line)
		}
	}
	for _, line := range lines[min(w.verdicts, len(lines)):] {
		for _, m := range w.models {
			for shard := range shardsPerModel {
				if strings.Contains(line, m.name) && strings.Contains(line, shardName(shard)) {
					w.condemn(m, shard)
				}
			}
		}
	}
	w.verdicts = len(lines)
}

// condemn records a verdict. That names no revision, so it counts only if one alone can be meant.
func (w *loadWorld) condemn(m *shardedModel, shard int) {
	var suspects []*modelRevision
	for _, revision := range m.revisions {
		if w.source.damageOf(revision.shards[shard]) == sent {
			suspects = append(suspects, revision)
		}
	}
	if len(suspects) == 1 {
		w.source.advance(suspects[0].shards[shard], sent, condemned)
		w.note("the daemon has condemned shard %d of revision %d of %s", shard, suspects[0].number, m.name)
	}
}

// damages gives how far each damage of a model has got by now.
func (w *loadWorld) damages(m *shardedModel) map[*shardFile]damage {
	w.readVerdicts()
	states := map[*shardFile]damage{}
	for _, revision := range m.revisions {
		for _, file := range revision.shards {
			states[file] = w.source.damageOf(file)
		}
	}
	return states
}

func (w *loadWorld) load(m *shardedModel, p loadPlan, follows bool) {
	l := &loading{model: m, follows: follows}
	loadBy := w.loadByMount
	if p.attach {
		loadBy = w.loadByAttach
	}
	w.loads++
	if loadBy(l, p) {
		w.wholeLoads++
	} else {
		m.unfinished = true
	}
}

// loadByMount reports whether the load got all of one revision.
func (w *loadWorld) loadByMount(l *loading, p loadPlan) bool {
	m := l.model
	w.note("load %s by mount, keeping shards open: %v", m.name, p.keepOpen)
	var open []*os.File
	defer func() {
		for _, f := range open {
			f.Close()
		}
	}()
	var lastOpen time.Time
	for shard := range shardsPerModel {
		w.apply(m, l, p.between[shard])
		before := w.damages(m)
		asked := time.Now()
		f, err := os.Open(w.path(m.name + "/" + shardName(shard)))
		if shard > 0 && time.Since(lastOpen) >= load.Gap {
			l.paused = true
		}
		lastOpen = asked

		data := make([]byte, m.latest().shards[shard].Size)
		var n int
		if err == nil {
			open = append(open, f)
			n, err = io.ReadFull(f, data)
			if !p.keepOpen {
				f.Close()
			}
		}
		if n >= MiB && !w.judge(l, shard, data[:n], before, false) {
			return false
		}
		if err != nil {
			w.note("  shard %d: %v", shard, err)
			if !errors.Is(err, syscall.EIO) || !l.lostItsRevision() {
				w.t.Fatalf("nothing explains that shard %d of %s gave %v", shard, m.name, err)
			}
			return false
		}
	}
	m.oldest = l.revision.number
	return true
}

// loadByAttach reports whether the load got all of one revision. The daemon reads the shards,
// so the events happen while the last one's transfer is held up or, if there is none, under the lease.
func (w *loadWorld) loadByAttach(l *loading, p loadPlan) bool {
	m := l.model
	w.note("load %s by attach", m.name)
	before := w.damages(m)
	gate := w.source.holdUp(m.revisions, shardsPerModel-1)
	var lease *client.Attachment
	var err error
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		lease, err = w.Attach(w.t.Context(), api.ResidentRequest{Model: m.name, Device: "cpu"})
	}()
	select {
	case <-gate.reached:
	case <-answered:
	}
	w.apply(m, l, slices.Concat(p.between[:]...))
	gate.open()
	<-answered
	if err != nil {
		w.note("  %v", err)
		explained := l.restarted || l.evicted || l.lostItsRevision()
		if !explained {
			w.t.Fatalf("nothing explains that the attach of %s gave %v", m.name, err)
		}
		return false
	}
	defer lease.Close()
	for shard := range shardsPerModel {
		data := slices.Clone(m.latest().shards[shard].Head) // Every revision has this header.
		for i := range tensorsPerShard {
			at := slices.IndexFunc(lease.Tensors, func(t api.Tensor) bool { return t.Name == tensorName(shard, i) })
			if at < 0 {
				w.t.Fatalf("the attach of %s lacks %s", m.name, tensorName(shard, i))
			}
			data = append(data, make([]byte, MiB)...)
			_, err := lease.File.ReadAt(data[len(data)-MiB:], lease.Tensors[at].Offset)
			check(w.t, err)
		}
		w.judge(l, shard, data, before, true)
	}
	return true
}

// judge fails the test unless the load may get these bytes of a shard. before is each damage
// as it was when the reader asked. It reports whether the load still has one revision.
func (w *loadWorld) judge(l *loading, shard int, data []byte, before map[*shardFile]damage, attached bool) bool {
	m := l.model
	file, damaged := identify(m.revisions, shard, data)
	if file == nil {
		w.t.Fatalf("shard %d of %s has bytes of no revision", shard, m.name)
		return false
	}
	w.note("  shard %d: revision %d, damaged: %v", shard, file.revision.number, damaged)
	if before[file] == condemned {
		w.readsAfterVerdict++
	}
	switch {
	case !damaged:
	case before[file] == condemned:
		w.t.Fatalf("a new reader got the condemned bytes of shard %d of %s", shard, m.name)
	case before[file] == removed:
		w.t.Fatalf("a new reader got damaged bytes of shard %d of %s, which the disk no longer has", shard, m.name)
	case w.source.damageOf(file) < sent:
		w.t.Fatalf("shard %d of %s has damage that the source never sent", shard, m.name)
	}
	if l.revision == nil {
		l.revision = file.revision
	}
	if file.revision == l.revision {
		return true
	}
	excuse := l.excuseForTwoRevisions()
	if attached || excuse == "" {
		w.t.Fatalf("one load of %s got revisions %d and %d, and no error", m.name, l.revision.number, file.revision.number)
	}
	w.note("  two revisions, since %s", excuse)
	return false
}

// excuseForTwoRevisions says why the shared mount does not promise to keep this load to
// one revision, or gives "". Both follow from when docs/semantics.md counts a load as over.
func (l *loading) excuseForTwoRevisions() string {
	switch {
	case l.paused:
		return "the loader paused for longer than a load is allowed"
	case l.follows && l.model.unfinished:
		return "the daemon took the load for the rest of one that had failed"
	}
	return ""
}

// lostItsRevision reports whether the source has lost a revision that the load may have wanted.
func (l *loading) lostItsRevision() bool {
	wanted := l.model.revisions[l.model.oldest:]
	if l.revision != nil {
		wanted = []*modelRevision{l.revision}
	}
	return slices.ContainsFunc(wanted, func(r *modelRevision) bool { return r.squashed })
}
