//go:build cgo

package gpuload

// The GPU tiers, whose calls to CUDA are made by a helper. It lives while a GPU has an arena.

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

var cudaLibrary = "libcuda.so.1"

const (
	cudaStartLimit = 2 * time.Minute // Without persistence mode, a start or a first context takes seconds for each GPU.
	cudaLinger     = 3 * time.Second // How long a helper outlives its last use, so that one load does not start it twice.
	cudaRetryAfter = time.Second
)

var errGPUFull = &Error{NoRoom, "the GPU is out of memory; other processes hold it, so stop one or choose another device"}

// A cudaDriver starts and ends the helper.
type cudaDriver struct {
	budget func(deviceBytes int64) int64

	mu       sync.Mutex // Guards the fields below, and each session's users and idle. It is held to start a helper.
	session  *cudaSession
	tiers    map[string]*tier // By name. They outlive the sessions.
	failure  error
	failedAt time.Time
}

// A cudaSession is the life of one helper.
type cudaSession struct {
	*helper
	devices []cudaDevice
	users   int
	idle    *time.Timer // Runs while there are no users.

	readBuffersMu sync.Mutex // Guards readBuffers.
	readBuffers   []*sharedBuffer
}

// cudaTiers gives a function that lists the devices that can share memory now. It makes no context.
func cudaTiers(budget func(deviceBytes int64) int64) func() ([]*tier, error) {
	return (&cudaDriver{budget: budget, tiers: map[string]*tier{}}).list
}

func (d *cudaDriver) list() (tiers []*tier, err error) {
	session, err := d.hold()
	if err != nil {
		return nil, err
	}
	defer d.release(session)
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, device := range session.devices {
		if d.tiers[device.Name] == nil {
			t := gpuTier(device.Name, device.Total, func(size int64) (arena, error) { return d.alloc(device.Name, size) })
			t.budget = d.budget(device.Total)
			d.tiers[device.Name] = t
		}
		tiers = append(tiers, d.tiers[device.Name])
	}
	return tiers, nil
}

// hold keeps a helper alive until release, and starts one if need be.
func (d *cudaDriver) hold() (*cudaSession, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.session == nil || d.session.hasEnded() {
		if time.Since(d.failedAt) < cudaRetryAfter {
			return nil, d.failure
		}
		d.session, d.failure = startCUDA()
		if d.failure != nil {
			d.failedAt = time.Now()
			return nil, d.failure
		}
	}
	if d.session.idle != nil {
		d.session.idle.Stop()
	}
	d.session.users++
	return d.session, nil
}

func startCUDA() (*cudaSession, error) {
	h, err := startHelper()
	if err != nil {
		return nil, err
	}
	session := &cudaSession{helper: h}
	if err := h.callWithin(cudaStartLimit, "CUDA.Open", cudaLibrary, &session.devices); err != nil {
		h.close()
		return nil, err
	}
	return session, nil
}

func (d *cudaDriver) release(session *cudaSession) {
	d.mu.Lock()
	defer d.mu.Unlock()
	session.users--
	if session.users == 0 {
		session.idle = time.AfterFunc(cudaLinger, func() { d.endIfIdle(session) })
	}
}

func (d *cudaDriver) endIfIdle(session *cudaSession) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if session.users > 0 {
		return
	}
	if d.session == session {
		d.session = nil
	}
	session.close()
	for _, buffer := range session.readBuffers {
		buffer.unmap()
	}
	session.readBuffers = nil
}

// A cudaArena is device memory that a helper has mapped. Its descriptor keeps the memory, so
// clients can still attach if that helper dies.
type cudaArena struct {
	driver  *cudaDriver
	session *cudaSession
	id      int
	size    int64
	file    *os.File
}

func (d *cudaDriver) alloc(device string, size int64) (arena, error) {
	session, err := d.hold()
	if err != nil {
		return nil, err
	}
	var made madeArena
	if err := session.callWithin(cudaStartLimit, "CUDA.Alloc", allocArgs{device, size}, &made); err != nil {
		d.release(session)
		return nil, err
	}
	a := &cudaArena{driver: d, session: session, id: made.ID, size: made.Size}
	a.file, err = session.callForFile("CUDA.Export", a.id)
	if err != nil {
		a.free()
		return nil, err
	}
	return a, nil
}

func (a *cudaArena) share() (*os.File, int64) { return a.file, a.size }
func (a *cudaArena) seal() error              { return nil }

func (a *cudaArena) free() {
	a.file.Close()
	_ = a.session.call("CUDA.Free", a.id, &struct{}{}) // A helper that has died has freed it.
	a.driver.release(a.session)
}

// A sharedBuffer is stageBytes of memory that both processes have mapped, so that no byte goes through a socket.
type sharedBuffer struct {
	session *cudaSession
	id      int
	bytes   []byte
}

func (b *sharedBuffer) buffer() []byte { return b.bytes }
func (b *sharedBuffer) unmap()         { _ = unix.Munmap(b.bytes) } // It fails only for what is not mapped.

func (a *cudaArena) newBuffer(pinned bool) (*sharedBuffer, error) {
	b := &sharedBuffer{session: a.session}
	if err := a.session.call("CUDA.NewBuffer", bufferArgs{Arena: a.id, Pinned: pinned}, &b.id); err != nil {
		return nil, err
	}
	file, err := a.session.callForFile("CUDA.ShareBuffer", b.id)
	if err == nil {
		defer file.Close()
		b.bytes, err = unix.Mmap(int(file.Fd()), 0, stageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		a.freeStage(b)
		return nil, err
	}
	return b, nil
}

func (a *cudaArena) newStage() (stage, error) { return a.newBuffer(true) }

func (a *cudaArena) freeStage(unused stage) {
	b := unused.(*sharedBuffer)
	b.unmap()
	if b.session == a.session { // Otherwise one of the two helpers has died.
		_ = a.session.call("CUDA.FreeBuffer", bufferArgs{Arena: a.id, Buffer: b.id}, &struct{}{}) // As in free.
	}
}

func (a *cudaArena) store(from stage, off, n int64) error {
	b := from.(*sharedBuffer)
	if b.session != a.session {
		return errors.New("the process that holds the NVIDIA driver has been replaced; try again")
	}
	return a.session.call("CUDA.Store", copyArgs{a.id, b.id, off, n}, &struct{}{})
}

func (a *cudaArena) readAt(p []byte, off int64) error {
	b, err := a.takeReadBuffer()
	if err != nil {
		return err
	}
	defer a.session.putReadBuffer(b)
	for len(p) > 0 {
		n := int64(min(len(p), stageBytes))
		if err := a.session.call("CUDA.Read", copyArgs{a.id, b.id, off, n}, &struct{}{}); err != nil {
			return err
		}
		copy(p, b.bytes[:n])
		p = p[n:]
		off += n
	}
	return nil
}

// takeReadBuffer gives one that is not pinned, since a GPU is read when it is short of memory, and pinning takes some.
func (a *cudaArena) takeReadBuffer() (*sharedBuffer, error) {
	s := a.session
	s.readBuffersMu.Lock()
	defer s.readBuffersMu.Unlock()
	if len(s.readBuffers) == 0 {
		return a.newBuffer(false)
	}
	last := s.readBuffers[len(s.readBuffers)-1]
	s.readBuffers = s.readBuffers[:len(s.readBuffers)-1]
	return last, nil
}

func (s *cudaSession) putReadBuffer(b *sharedBuffer) {
	s.readBuffersMu.Lock()
	defer s.readBuffersMu.Unlock()
	s.readBuffers = append(s.readBuffers, b)
}
