package placement

// What a fleet's state costs in memory, and the limits on it. A change is charged for
// what it adds before it is made, and Expire counts everything afresh. So the count is
// never too low, and what has been freed shows within a heartbeat.

import (
	"fmt"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
)

const (
	maxNodes      = 6000
	maxStateBytes = 144 << 20
	maxClaimBytes = 8 << 20

	// heartbeatReserve is the part of maxStateBytes that lists of models cannot take, so
	// that a full fleet does not silence the nodes that it has.
	heartbeatReserve = 4 << 20
)

// The bytes that each record takes besides its strings, with the slack of the maps and
// slices that hold it. TestTheCountedBytesCoverTheHeap checks them.
const (
	nodeBytes       = 896
	gpuBytes        = 192
	modelBytes      = 144
	revisionBytes   = 288
	checkpointBytes = 112
	tableBytes      = 448 // Even one entry takes a group of eight.
	holderBytes     = 104
	memberBytes     = 152
	claimBytes      = 224
	subjectBytes    = 192
	sourceBytes     = 64
	engineRowBytes  = 160
	taskBytes       = 80
	startCacheBytes = 320
)

// textBytes allows for the header, and for the allocator's rounding up.
func textBytes(texts ...string) (bytes int) {
	for _, text := range texts {
		bytes += 32 + len(text) + len(text)/7
	}
	return bytes
}

// reportBytes counts what a node keeps of its last report.
func reportBytes(r *api.Report) int {
	bytes := nodeBytes + textBytes(r.Node, r.Node, r.Mount, r.PeerURL, r.Digest, r.ChoicesDigest) // The first report's name stays as a key.
	for _, g := range r.GPUs {
		bytes += gpuBytes + textBytes(g.UUID) + textBytes(g.Resident...)
	}
	return bytes
}

// listBytes counts what a node keeps of a report's start caches, measured starts and tasks.
func listBytes(r *api.Report) (bytes int) {
	for _, start := range r.EngineStarts {
		bytes += engineRowBytes + textBytes(start.Model)
	}
	for _, c := range r.StartCaches {
		bytes += engineRowBytes + startCacheBytes + textBytes(c.Model, c.Revision, c.ID, c.Program, c.Tenant, c.Namespace, c.SHA256)
	}
	if bytes > 0 {
		bytes += tableBytes
	}
	for _, t := range r.Tasks {
		bytes += taskBytes + textBytes(t.ID, t.State, t.Exact, t.Revision, t.Error)
	}
	return bytes
}

func (t *table[V]) bytes(each int) int {
	if t == nil || t.peak == 0 {
		return 0
	}
	return tableBytes + t.peak*each
}

// growth gives the most that an entry for n would add.
func (t *table[V]) growth(n *node, each int) int {
	switch {
	case t.has(n):
		return 0
	case len(t.all()) == 0:
		return tableBytes + each
	}
	return each
}

func (s subject) bytes() int {
	bytes := subjectBytes + textBytes(s.name, s.checkpoint)
	counted := map[*digest]bool{} // Sources share their lists.
	for _, from := range s.sources {
		bytes += sourceBytes
		if len(from.weights) > 0 && !counted[&from.weights[0]] {
			counted[&from.weights[0]] = true
			bytes += 4 * cap(from.weights)
		}
	}
	return bytes
}

func (f *Fleet) countStateBytes() (bytes int) {
	for _, n := range f.list {
		bytes += reportBytes(&n.Report) + n.listBytes
	}
	for _, m := range f.models {
		bytes += modelBytes + textBytes(m.name)
		for _, rev := range m.revisions {
			bytes += revisionBytes + textBytes(rev.id) + rev.holders.bytes(holderBytes) + rev.joined.bytes(memberBytes)
			for _, c := range rev.checkpoints {
				bytes += checkpointBytes + textBytes(c.name) + textBytes(c.sets...) + c.holders.bytes(holderBytes)
			}
		}
	}
	return bytes
}

// revisionGrowth gives a revision, and what its record would add. For one that has no
// record yet, it gives an empty stand-in.
func (f *Fleet) revisionGrowth(name, id string) (*revision, int) {
	m := f.models[name]
	if rev := f.find(m, id); rev != nil {
		return rev, 0
	}
	bytes := revisionBytes + textBytes(id)
	if m == nil {
		bytes += modelBytes + textBytes(name)
	}
	return &unknownRevision, bytes
}

// unknownRevision is never changed.
var unknownRevision revision

// checkpointGrowth is revisionGrowth for the checkpoint that a holding is of.
func (rev *revision) checkpointGrowth(h api.Holding) (checkpoint, int) {
	if c := rev.findCheckpoint(h.Checkpoint, digestOf(h.Weights)); c != nil {
		return *c, 0
	}
	if h.Weights == "" {
		return checkpoint{}, 0
	}
	return checkpoint{}, checkpointBytes + textBytes(h.Checkpoint, h.Checkpoint)
}

// reportGrowth gives the most that a report would add.
func (f *Fleet) reportGrowth(r *api.Report) int {
	n := f.nodes[r.Node]
	if r.Leaving || !n.understands(r) {
		return 0
	}
	bytes := reportBytes(r)
	if n != nil {
		bytes = max(0, bytes-reportBytes(&n.Report))
	}
	if r.Models == nil {
		return bytes
	}
	ofLists := listBytes(r)
	if n != nil {
		ofLists = max(0, ofLists-n.listBytes)
	}
	bytes += ofLists
	for _, h := range r.Models {
		rev, ofRevision := f.revisionGrowth(h.Model, h.Revision)
		_, ofCheckpoint := rev.checkpointGrowth(h)
		bytes += ofRevision + ofCheckpoint + rev.holders.growth(n, holderBytes)
	}
	for _, row := range r.Checkpoints {
		rev, _ := f.revisionGrowth(row.Model, row.Revision) // A new one was counted above.
		c, ofCheckpoint := rev.checkpointGrowth(row.Holding)
		bytes += ofCheckpoint + max(0, textBytes(row.Sets...)-textBytes(c.sets...))
		if holdingOf(row.Holding).begun() {
			bytes += c.holders.growth(n, holderBytes)
		}
	}
	return bytes
}

func (f *Fleet) peersGrowth(req api.PeersRequest) int {
	n := f.nodes[req.Node]
	if n == nil {
		return 0
	}
	rev, bytes := f.revisionGrowth(req.Model, req.Revision)
	return bytes + rev.joined.growth(n, memberBytes)
}

func (f *Fleet) admitState(growth, most int) error {
	if growth > 0 && f.stateBytes+growth > most {
		return fmt.Errorf("the fleet's records are at their limit of %d MiB; evict models, or give some nodes a hint service of their own",
			maxStateBytes>>20)
	}
	return nil
}

// AdmitReport names the limit that Apply would pass, or is nil. Apply, Peers and Place
// enforce no limit themselves, so a server asks first.
func (f *Fleet) AdmitReport(r api.Report) error {
	joins := r.Models != nil && !r.Leaving && f.nodes[r.Node] == nil
	if joins && len(f.nodes) >= maxNodes {
		return fmt.Errorf("the fleet is at its limit of %d nodes; give some nodes a hint service of their own", maxNodes)
	}
	if len(r.Choices) > 0 && r.ChoicesDigest != f.chosen.digest && len(f.chosen.set) > 4*choice.Max {
		return fmt.Errorf("the fleet is at its limit of %d choices; release some with `stoke use --latest`", 4*choice.Max)
	}
	if r.Models == nil {
		return f.admitState(f.reportGrowth(&r), maxStateBytes)
	}
	return f.admitState(f.reportGrowth(&r), maxStateBytes-heartbeatReserve)
}

// AdmitPeers names the limit that Peers would pass, or is nil.
func (f *Fleet) AdmitPeers(req api.PeersRequest) error {
	return f.admitState(f.peersGrowth(req), maxStateBytes-heartbeatReserve)
}

// AdmitPlace names the limit that recent placements have reached, or is nil. The last
// request that it admits may pass that limit by its own size.
func (f *Fleet) AdmitPlace(req api.PlaceRequest, now time.Time) error {
	if !req.DryRun && f.claimed.bytesAt(now) >= maxClaimBytes {
		return fmt.Errorf("the fleet is at its limit of %d MiB of recent placements; wait %v, or set dry_run", maxClaimBytes>>20, ClaimTime)
	}
	return nil
}

// A claimLedger counts the bytes of the claims that have not ended.
type claimLedger struct {
	charges []charge // One for each request, oldest first.
	total   int
}

type charge struct {
	bytes int
	until time.Time
}

func (l *claimLedger) add(bytes int, now time.Time) {
	l.total = l.bytesAt(now) + bytes
	for len(l.charges) > 0 && !now.Before(l.charges[0].until) {
		l.charges = l.charges[1:]
	}
	l.charges = append(l.charges, charge{bytes, now.Add(ClaimTime)})
}

func (l *claimLedger) bytesAt(now time.Time) int {
	bytes := l.total
	for _, c := range l.charges {
		if now.Before(c.until) {
			break
		}
		bytes -= c.bytes
	}
	return bytes
}
