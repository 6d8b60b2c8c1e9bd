package fusefs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

func TestErrorsBecomeTheKernelsAnswers(t *testing.T) {
	missing := fmt.Errorf("at the source: %w", fs.ErrNotExist)
	cases := []struct {
		op   string
		err  error
		want fuse.Status
	}{
		{"read", nil, fuse.OK},
		{"lookup", missing, fuse.ENOENT},
		{"list", missing, fuse.ENOENT},
		{"open", missing, fuse.EIO},
		{"read", missing, fuse.EIO},
		{"lookup", context.DeadlineExceeded, fuse.EIO},
		{"lookup", fs.ErrPermission, fuse.EIO},
		{"read", context.Canceled, fuse.EIO},
		{"read", fmt.Errorf("wait: %w", errKilled), fuse.EINTR},
		{"open", fmt.Errorf("open: %w", ErrStale), fuse.Status(syscall.ESTALE)},
	}
	for _, c := range cases {
		withRig(t, func(r *rig) {
			got := r.errno(c.op, "w", c.err)
			logged := r.logs.Len() > 0
			if got != c.want || logged != (got == fuse.EIO) {
				t.Errorf("%s with %v gave %v, and logged %q; want %v", c.op, c.err, got, r.logs.String(), c.want)
			}
		})
	}
}

func TestALookupTellsAMissingNameFromAFailure(t *testing.T) {
	withRig(t, func(r *rig) {
		lookup := func(name string) fuse.Status {
			return r.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, name, new(fuse.EntryOut))
		}
		r.mustBe(fuse.ENOENT, lookup(strings.Repeat("n", 255)))
		r.mustBe(fuse.Status(syscall.ENAMETOOLONG), lookup(strings.Repeat("n", 256)))
		r.daemon.fail = errors.New("the source is down")
		r.mustBe(fuse.EIO, lookup("other"))
	})
}

func TestAPathsErrorsAreLoggedOnceASecond(t *testing.T) {
	withRig(t, func(r *rig) {
		for range 25 {
			r.errno("read", "a", errUnstable)
			r.errno("read", "b", errUnstable)
			time.Sleep(100 * time.Millisecond)
		}
		a, b := strings.Count(r.logs.String(), "path=/a"), strings.Count(r.logs.String(), "path=/b")
		if a != 3 || b != 3 {
			t.Errorf("2.5 s of errors took %d and %d lines", a, b)
		}
	})
}

func TestOnlyAFatalSignalEndsAWait(t *testing.T) {
	withRig(t, func(r *rig) {
		var killed atomic.Bool
		r.isDying = func(pid uint32) bool { return pid == 7 && killed.Load() }
		r.daemon.await = func(ctx context.Context, _, _ int64) error {
			<-ctx.Done()
			return context.Cause(ctx)
		}
		in := &fuse.ReadIn{Fh: r.open().Fh, Size: 1}
		in.Pid = 7
		interrupt, answer := make(chan struct{}), make(chan fuse.Status, 1)
		go func() { answer <- r.send(interrupt, in) }()

		close(interrupt)
		time.Sleep(time.Minute)
		if len(answer) > 0 {
			t.Fatalf("a harmless signal gave %v", <-answer)
		}
		killed.Store(true) // The kernel sends no second interrupt.
		r.mustBe(fuse.EINTR, <-answer)
	})
}

// A backend may keep a request's context, and first look at it after the answer.
func TestARequestThatNeverWaitedEndsToo(t *testing.T) {
	withRig(t, func(r *rig) {
		ctx := r.request(nil, &fuse.InHeader{})
		ctx.end()
		synctest.Wait()
		if ctx.Err() == nil {
			t.Error("its context lives on")
		}
	})
}

func TestAPendingKillIsReadFromAThreadsStatus(t *testing.T) {
	statuses := map[string]bool{
		"SigPnd:\t0000000000000100\nShdPnd:\t0000000000000000\n": true,
		"SigPnd:\t0000000000000000\nShdPnd:\t0000000000004100\n": true,
		"SigPnd:\t0000000000002000\nSigBlk:\tffffffffffffffff\n": false,
		"": false,
	}
	for status, want := range statuses {
		if hasKillPending(status) != want {
			t.Errorf("%q gave %v", status, !want)
		}
	}
}
