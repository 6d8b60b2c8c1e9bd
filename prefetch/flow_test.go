package prefetch

import (
	"context"
	"io"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// The test hangs if the copy loop takes the queue's lock. It runs on the real clock, since
// synctest's stands still while a tick waits for that lock.
func TestABodyFlowsWhileTheQueueIsLocked(t *testing.T) {
	const blocks = 4 * bufferSize / block
	reading, locked := make(chan struct{}, 1), make(chan struct{})
	var requests atomic.Int32
	r := newRig(t, Options{RangeBlocks: blocks}, blocks, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
		if requests.Add(1) > 1 { // A hedge.
			return nil, sleep(ctx, time.Hour)
		}
		return readerFunc(func(p []byte) (int, error) {
			select {
			case reading <- struct{}{}:
			default:
			}
			<-locked
			time.Sleep(2 * tickEvery) // So that each read is a pulse.
			return body.Read(p)
		}), nil
	})
	want := r.Want(0, r.want.Size, Lent)
	<-reading

	r.q.mu.Lock()
	close(locked)
	for !r.blob.Info().Complete {
		time.Sleep(time.Millisecond)
	}
	r.q.mu.Unlock()

	err := wait(want)
	if got := r.q.Stats().Bytes; err != nil || got != r.want.Size {
		t.Errorf("counted %d bytes of %d: %v", got, r.want.Size, err)
	}
}

func TestSpeedIsReadWhileTheQueueIsLocked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 2000, after(firstByte))
		r.fetchAll(t)
		time.Sleep(2 * tickEvery)
		want := math.Floor(r.q.Stats().Speed)
		r.q.mu.Lock()
		defer r.q.mu.Unlock()
		if got := r.q.Speed(); got == 0 || got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestACrowdedFileGoesOnOnceItsWritesEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 2, after(firstByte))
		r.Want(0, 1, Blocked)
		r.writers.Add(maxWriters)
		began := time.Now()
		want := r.Want(block, 1, Ahead)
		time.Sleep(tickEvery * 3 / 2)
		r.writers.Add(-maxWriters)
		err := wait(want)
		if took := time.Since(began); err != nil || took != 2*tickEvery+firstByte {
			t.Errorf("it took %v: %v", took, err)
		}
	})
}
