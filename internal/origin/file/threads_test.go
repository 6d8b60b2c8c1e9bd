package file

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestCallsThatHangTakeOnlySoManyThreads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const most = 3
		pool, resume := make(threads, most), make(chan struct{})
		var begun, discarded atomic.Int32
		try := func() (int, error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			hang := func() (int, error) {
				begun.Add(1)
				<-resume
				return 7, nil
			}
			return call(ctx, pool, hang, func(int) { discarded.Add(1) })
		}
		for range 10 {
			if _, err := try(); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("got %v", err)
			}
		}
		close(resume)
		synctest.Wait()
		if begun.Load() != most || discarded.Load() != most {
			t.Errorf("%d calls were begun, and %d results discarded", begun.Load(), discarded.Load())
		}
		if got, err := try(); got != 7 || err != nil {
			t.Errorf("after the hang: %d, %v", got, err)
		}
	})
}
