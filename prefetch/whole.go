package prefetch

// A server that ignores Range sends each blob from its start. Asked range by range,
// it would send the start once for each, so the blob is taken in one pass.

import (
	"errors"
	"time"

	"stoke.dev/stoke/cache"
)

// needsWhole reports whether err says that the source sends only whole blobs.
func needsWhole(err error) bool {
	var whole interface{ Whole() bool }
	return errors.As(err, &whole) && whole.Whole()
}

// runWhole asks for all of the blob. The job has no other fetch meanwhile.
func (f *fetch) runWhole() error {
	j := f.job
	defer f.retire()
	if j.src.Fetched != nil {
		defer func() { j.src.Fetched(Transfer{f.class, 0, f.bytes, f.began, time.Now()}) }()
	}
	for {
		a := f.nextAttempt(0, j.blob.Size())
		err := a.cause(f.pass(a))
		a.close()
		if !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

// pass keeps each run of blocks that is missing and has room. Blocks that are on
// disk and only need a check are left to a fetch of their own.
func (f *fetch) pass(a *attempt) (noRoom error) {
	j := f.job
	for next := 0; next < j.blocks(); {
		lo, hi, checkable := j.blob.Gap(next, j.blocks(), j.q.opts.RangeBlocks)
		next = hi
		if lo == hi || checkable {
			continue
		}
		err := f.keep(a, lo, hi)
		if _, full := errors.AsType[*cache.FullError](err); full {
			noRoom = err
		} else if err != nil {
			return err
		}
	}
	return noRoom
}

// keep reads on to blocks [lo, hi), and writes them.
func (f *fetch) keep(a *attempt, lo, hi int) error {
	j, class := f.job, f.class
	if hi <= f.wanted.lo || f.wanted.hi <= lo {
		class = max(class, Ahead) // They may not take the room that is kept for waiting readers.
	}
	w, err := j.src.Fill(lo, hi, class)
	if err != nil {
		return err
	}
	defer w.Close()
	if a.body == nil {
		if err := f.open(a, j.blob.Size()); err != nil {
			return err
		}
	}
	_, err = f.stream(a, w)
	a.off, _ = w.Remaining()
	return err
}
