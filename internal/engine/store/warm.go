package store

// A loader that maps a file from disk waits for one small read at a time. While
// it does, the store reads the checkpoint into the page cache ahead of it, with
// enough reads in flight to keep the disk at its limit.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
)

const (
	warmChunk   = 16 << 20
	warmReaders = 4
	warmWatch   = 10 * time.Second // How long after an open its load may begin.
)

var errDropped = errors.New("the model's pages were dropped")

// Warm says that the file, which is sealed, may soon be read through the page cache.
func (f *File) Warm() {
	s, e, o := f.s, f.e, f.o
	if !s.prefetch || !model.IsWeights(f.file) || o.size <= warmChunk || s.isResident(o) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil || e.warming {
		return
	}
	ctx, l, end := s.begin(s.ctx, e)
	l.warms = true
	s.background(func() {
		defer end()
		if s.beingRead(ctx, o) {
			s.warm(ctx, e, f.file)
		}
	})
}

// isResident goes by samples, since counting every page of a hot file takes milliseconds.
func (s *Store) isResident(o *object) bool {
	const samples = 16
	for i := range int64(samples) {
		if n, err := s.cache.Resident(o.id, o.size/samples*i, 1); err == nil && n == 0 {
			return false
		}
	}
	return true
}

// beingRead waits until more of o has entered the page cache than a header would
// bring. That is the only sign of its reads that passthrough leaves.
func (s *Store) beingRead(ctx context.Context, o *object) bool {
	before, _ := s.cache.Resident(o.id, 0, o.size)
	pause := time.Millisecond
	for deadline := time.Now().Add(warmWatch); time.Now().Before(deadline); pause = min(pause*5/4, 100*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return false
		}
		if now, _ := s.cache.Resident(o.id, 0, o.size); now-before > warmChunk {
			return true
		}
	}
	return false
}

// warm reads the checkpoint from f on, as far as memory allows.
func (s *Store) warm(ctx context.Context, e *entry, f model.File) {
	s.mu.Lock()
	checkpoint, _ := e.arranged().Containing(f.Path)
	taken := e.warming
	e.warming = true
	s.mu.Unlock()
	if taken {
		return
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		e.warming = false
	}()
	at := max(0, slices.Index(checkpoint.Weights, f))
	began, spare := time.Now(), spareMemory()
	room := spare
	var readers errgroup.Group
	readers.SetLimit(warmReaders)
	for _, f := range slices.Concat(checkpoint.Weights[at:], checkpoint.Weights[:at]) {
		s.mu.Lock()
		o, err := s.acquire(e, f)
		s.mu.Unlock()
		if err != nil {
			break
		}
		defer s.release(o)
		for off := int64(0); off < f.Size && room > 0 && ctx.Err() == nil && s.cache.Info(o.id).Sealable; off += warmChunk {
			n := min(warmChunk, f.Size-off)
			if have, _ := s.cache.Resident(o.id, off, n); have < n {
				room -= n
				readers.Go(func() error { return o.blob.LoadPages(off, n) })
			}
		}
	}
	if err := readers.Wait(); err != nil {
		s.log.Debug("could not read ahead from the disk", "model", e.Name, "cause", err)
	} else if read := spare - room; read >= 16*warmChunk {
		s.diskSpeed.Store(int64(float64(read) / time.Since(began).Seconds()))
	}
}

// spareMemory is how much may be read ahead before it would push itself out. The
// pages count against the daemon's own cgroup.
func spareMemory() int64 {
	var kib, limit int64
	info, _ := os.ReadFile("/proc/meminfo")
	_, available, _ := strings.Cut(string(info), "MemAvailable:")
	_, _ = fmt.Sscan(available, &kib) // Zero reads nothing ahead.
	groups, _ := os.ReadFile("/proc/self/cgroup")
	_, group, _ := strings.Cut(string(groups), "0::")
	text, _ := os.ReadFile("/sys/fs/cgroup" + strings.TrimSpace(group) + "/memory.max")
	_, _ = fmt.Sscan(string(text), &limit) // It is "max" when there is none.
	return min(kib<<10, cmp.Or(limit, kib<<10)) / 2
}

// DropPages removes a checkpoint's cache files from the page cache, so that the
// benchmark can time the disk. It refuses a model that is open.
func (s *Store) DropPages(ctx context.Context, name string) (Model, error) {
	e, rel, _, err := s.known(ctx, name)
	if err != nil {
		return Model{}, err
	}
	var files []model.File
	err = whenIdle(func() (wait bool, err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		files, wait = e.selection(e.choiceFor(rel)).Files, e.opens > 0
		for l := range e.tasks {
			if l.warms && e.opens == 0 {
				l.cancel(errDropped)
				wait = true
			}
		}
		if wait {
			err = errInUse(e.Name)
		}
		return wait, err
	})
	for _, f := range files {
		if err != nil || s.cache.Info(e.ids[f.Path]).DiskBytes == 0 {
			continue
		}
		var o *object
		s.mu.Lock()
		o, err = s.acquire(e, f)
		s.mu.Unlock()
		if err == nil {
			err = o.blob.DropPages()
			s.release(o)
		}
	}
	return s.describeSelected(e), err
}
