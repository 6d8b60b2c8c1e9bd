package gpuload

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A stoppedFile gives its start, and the rest only once resumed is closed.
type stoppedFile struct {
	File
	resumed chan struct{}
}

func (f stoppedFile) ReadAt(ctx context.Context, p []byte, off int64) error {
	if off+int64(len(p)) > chunkBytes+mib {
		select {
		case <-f.resumed:
		case <-ctx.Done():
			return fmt.Errorf("read: %w", context.Cause(ctx))
		}
	}
	return f.File.ReadAt(ctx, p, off)
}

func TestLoadsFromASilentSourceKeepNoOtherWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 3 * chunkBytes
		m, files, resumed := newManager(t, 1<<30), ofSize(size), make(chan struct{})
		attach := func(req Request) {
			lease, err := m.Attach(t.Context(), req)
			if err != nil {
				t.Error(err)
				return
			}
			defer lease.Release()
			got, want := make([]byte, size), files["w.safetensors"]
			if _, err := lease.File.ReadAt(got, 0); err != nil || !want.Matches(got, want.Size-size) {
				t.Errorf("%s has wrong bytes: %v", req.Checkpoint.Model, err)
			}
		}
		for i := range maxLoads {
			req := request(fmt.Sprint("silent", i), Host, files)
			open := req.Checkpoint.Open
			req.Checkpoint.Open = func(ctx context.Context, name string) (File, error) {
				f, err := open(ctx, name)
				return stoppedFile{f, resumed}, err
			}
			go attach(req)
		}
		time.Sleep(10 * time.Second)
		time.AfterFunc(time.Minute, func() { close(resumed) })

		began := time.Now()
		attach(request("healthy", Host, files))
		if waited := time.Since(began); waited > 2*stalledAfter {
			t.Errorf("the healthy load waited %v", waited)
		}
		<-resumed
		synctest.Wait()
	})
}

// A lateFailingArena fails its first store, after the load has been told to give up its turn.
type lateFailingArena struct {
	arena
	stores atomic.Int64
}

func (*lateFailingArena) seal() error { return nil }

func (a *lateFailingArena) lane(work func(put) error) error {
	return work(func(_, _ int64, read func([]byte) error) error {
		if err := read(nil); err != nil || a.stores.Add(1) > 1 {
			return err
		}
		time.Sleep(10 * stalledAfter)
		return errors.New("the device has failed")
	})
}

func TestAChunkWhoseStoreFailsDuringAStallIsLeftToDo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var loads turns
		loads.waiting.Add(1)
		left, err := loads.fillUntilStalled(t.Context(), &lateFailingArena{}, []chunk{
			{read: func(context.Context, []byte, *[]byte) error { return nil }},
			{off: 1, read: func(ctx context.Context, _ []byte, _ *[]byte) error {
				<-ctx.Done()
				return context.Cause(ctx)
			}},
		})
		if !errors.Is(err, errStalled) || len(left) != 2 {
			t.Errorf("%d chunks are left, with %v; want both", len(left), err)
		}
	})
}
