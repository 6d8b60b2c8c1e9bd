package starts

// A loader's reads of a whole file do not come to the daemon. Their only sign is that the file's pages arrive.

import (
	"cmp"
	"time"

	"stoke.dev/stoke/internal/engine/revision"
)

// pageCountShare keeps the counting to one part in this many of a core. A shard of 5 GB takes milliseconds.
const pageCountShare = 50

// A pageWatch follows the shards that a start has opened, and that are on the disk but not all in memory. Only the sampler uses it.
type pageWatch struct {
	resident  map[revision.File]int64
	countedAt time.Time
	next      time.Time
}

// look reports whether the disk has been at work on them, and since when. It adds the shards that have been opened meanwhile.
func (p *pageWatch) look(node Node, added []revision.File, now time.Time) (since time.Time, isAtDisk bool) {
	if p.resident == nil {
		p.resident = map[revision.File]int64{}
	}
	if len(added) == 0 && (len(p.resident) == 0 || now.Before(p.next)) {
		return since, false
	}
	for _, f := range added {
		p.resident[f] = f.Size // Its first count is no growth.
	}
	for f, before := range p.resident {
		bytes, isReading, err := node.Residency(f)
		isAtDisk = isAtDisk || isReading || bytes > before
		p.resident[f] = bytes
		if err != nil || bytes == f.Size && !isReading {
			delete(p.resident, f)
		}
	}
	since = cmp.Or(p.countedAt, now)
	p.countedAt = time.Time{}
	if len(p.resident) > 0 {
		p.countedAt = now
	}
	p.next = now.Add(pageCountShare * time.Since(now))
	return since, isAtDisk
}
