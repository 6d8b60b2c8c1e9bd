package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"stoke.dev/stoke/fusefs"
)

// An answerer runs one keeper's calls against the daemon.
type answerer struct {
	*wire
	backend Backend
	running sync.WaitGroup
	// abandoned says that the keeper may still be copying from the shared memory, and will never say when it has finished.
	abandoned atomic.Bool
	renewing  atomic.Bool // The daemon has ended the connection so as to make a new one.

	mu    sync.Mutex // Guards tasks, and their files and holds.
	tasks map[uint64]*task
}

// A task is one call. That of an open or an await lasts until it is ended.
type task struct {
	cancel context.CancelFunc
	users  sync.WaitGroup // The calls that are about it.
	file   *sentFile
	hold   fusefs.Hold
}

// A sentFile is an open file, and the cache file that the keeper was sent for it.
type sentFile struct {
	File
	local *os.File
}

// take never waits, so calls take effect in the order that they were sent.
func (a *answerer) take(m *message) {
	a.mu.Lock()
	defer a.mu.Unlock()
	of := a.tasks[m.Of]
	if m.Op == opEnd {
		if of != nil {
			delete(a.tasks, m.Of)
			of.cancel()
		}
		return
	}
	if of == nil {
		of = &task{}
	}
	ctx, cancel := context.WithCancel(context.Background())
	t := &task{cancel: cancel}
	file, hold := of.file, of.hold
	a.tasks[m.ID] = t
	of.users.Add(1)
	a.running.Go(func() {
		defer of.users.Done()
		defer cancel()
		answer, release, err := a.run(ctx, m, t, file, hold)
		if err != nil {
			answer = failure(err)
		}
		a.reply(m.ID, answer)
		if release != nil {
			<-ctx.Done()
			t.users.Wait()
			release()
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.tasks, m.ID)
	})
}

func (a *answerer) reply(id uint64, m *message) {
	m.ID = id
	if a.send(m) != nil {
		_ = a.conn.CloseWrite() // The keeper then closes its end, and asks again over a new connection.
	}
}

var errMoved = errors.New("the cache file has moved to another disk")

var errUnreadable = errors.New("the keeper could not read the cache file")

// run answers the call m, whose task is t. file and hold are what the call is about, if
// anything. A call that opens or holds something also gives the function that releases it.
func (a *answerer) run(ctx context.Context, m *message, t *task, file *sentFile, hold fusefs.Hold) (_ *message, release func(), _ error) {
	switch {
	case m.Op == opLookup:
		found, err := a.backend.Lookup(ctx, m.Path)
		return &message{Attrs: []attr{attr(found)}}, nil, err
	case m.Op == opList:
		list, err := a.backend.List(ctx, m.Path)
		answer := &message{}
		for _, found := range list {
			answer.Attrs = append(answer.Attrs, attr(found))
		}
		return answer, nil, err
	case m.Op == opSpace:
		total, free := a.backend.Space()
		return &message{Size: total, Free: free}, nil, nil
	case m.Op == opOpen:
		return a.open(ctx, m, t)
	case m.Op == opAwait && file != nil && isWithin(m.Off, m.N, file.Size()):
		return a.await(ctx, m, t, file)
	case m.Op == opIntact && hold != nil:
		var readErr error
		if m.Failed {
			readErr = errUnreadable
		}
		return &message{Failed: !hold.Intact(readErr)}, nil, nil
	}
	return nil, nil, fmt.Errorf("the daemon cannot answer this %q; if it is older than the keeper, upgrade it", m.Op)
}

func isWithin(off, n, size int64) bool { return off >= 0 && n >= 0 && n <= size-off }

func (a *answerer) await(ctx context.Context, m *message, t *task, file *sentFile) (answer *message, release func(), err error) {
	hold, err := file.Await(ctx, m.Off, m.N)
	if err != nil {
		return nil, nil, err
	}
	if file.Local() != file.local { // It has moved to another disk. Over a new connection, the keeper opens its files again.
		hold.Release()
		a.renewing.Store(true)
		_ = a.conn.CloseWrite()
		return nil, nil, errMoved
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	t.hold = hold
	shared, isShared := hold.(SharedHold)
	if !isShared {
		return &message{}, hold.Release, nil
	}
	release = func() {
		if !a.abandoned.Load() { // Or else its memory must never be used for other bytes.
			hold.Release()
		}
	}
	return &message{Pieces: shared.Places()}, release, nil
}

func (a *answerer) open(ctx context.Context, m *message, t *task) (answer *message, release func(), err error) {
	open := a.backend.Open
	if m.Again {
		open = a.backend.Reopen
	}
	opened, err := open(ctx, fusefs.OpenRequest{
		Path: m.Path, Version: m.Version, Sealed: m.Sealed, Warm: m.Warm, Direct: m.Direct, Own: m.Own,
		By: fusefs.Opener{User: m.User, PID: m.PID, Name: m.Process},
	})
	if err != nil {
		return nil, nil, err
	}
	file := &sentFile{opened.(File), opened.Local()}
	answer = &message{Size: file.Size(), files: []*os.File{file.local}}
	if !m.Sealed {
		if sums, block, err := file.Sums(); err == nil { // Without them, its reads wait for a daemon.
			answer.Block = block
			answer.files = append(answer.files, sums)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	t.file = file
	return answer, file.Close, nil
}

// close ends every call, file and hold. cause is why nothing more is received.
func (a *answerer) close(cause error) {
	keeperHasClosed := errors.Is(cause, io.EOF) || errors.Is(cause, syscall.ECONNRESET)
	a.abandoned.Store(!keeperHasClosed)
	a.wire.close()
	a.mu.Lock()
	for _, t := range a.tasks {
		t.cancel()
	}
	a.mu.Unlock()
	a.running.Wait()
}
