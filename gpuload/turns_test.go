package gpuload

import (
	"context"
	"fmt"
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
	if off+int64(len(p)) > spanBytes+mib {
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
		const size = 3 * spanBytes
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
		for i := range maxScans {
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
