package origin

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// A Historian is a Source whose store may keep the versions that have been overwritten or
// deleted. Its Read gives those too, for as long as they are kept.
type Historian interface {
	Source
	// History gives the changes to every key that begins with prefix. Those of one key come
	// oldest first. It fails with ErrLongHistory if there are more than MaxHistory.
	History(ctx context.Context, prefix string) ([]Change, error)
}

// A Change is the writing of one version of an object, or its end.
type Change struct {
	Entry // Its Name is the whole key, and the rest is as List gave it then.
	At    time.Time
	Ended bool // The key lost this Version; or whichever it had, if that is empty.
}

// MaxHistory bounds the cost of one History.
const MaxHistory = 20_000

// ErrLongHistory means that a History was given up.
var ErrLongHistory error = &Error{
	Final: true, Cause: fmt.Sprintf("its objects have changed over %d times; expire old versions with a lifecycle rule", MaxHistory),
}

const maxOldVersions = 16_384

// OldVersions remembers the IDs under which a store keeps objects that are no longer
// current, so that only the first range of each has to look for it. The zero value is empty.
type OldVersions struct {
	mu  sync.Mutex
	ids map[Object]string
}

// ID gives "" for an object that is not known to be old.
func (v *OldVersions) ID(obj Object) string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.ids[obj]
}

// Set records an ID. An empty one forgets the last.
func (v *OldVersions) Set(obj Object, id string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.ids == nil || len(v.ids) >= maxOldVersions {
		v.ids = map[Object]string{}
	}
	v.ids[obj] = id
}
