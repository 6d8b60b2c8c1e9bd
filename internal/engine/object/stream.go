package object

// Where an object's bytes come from. Repos of a Hub share objects, so one may be open under
// several paths. Each is a place that it can be fetched from.

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

// maxPlaces bounds the places that one range is asked for at.
const maxPlaces = 16

// place gives the file that the object is fetched as, whose model pays for it. That is a
// live user's, unless only the fetches of one who has gone are left.
func (o *object) place() revision.File {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.handles) == 0 {
		return o.last
	}
	return o.handles[len(o.handles)-1].File
}

func samePlace(a, b revision.File) bool {
	return a.Version == b.Version && a.MountPath() == b.MountPath()
}

// otherPlaces gives the places of the live users, latest first, but for one that has been tried.
func (o *object) otherPlaces(tried revision.File) []revision.File {
	o.mu.Lock()
	defer o.mu.Unlock()
	places := []revision.File{tried}
	for _, h := range slices.Backward(o.handles) {
		isNew := !slices.ContainsFunc(places, func(f revision.File) bool { return samePlace(f, h.File) })
		if isNew && len(places) < maxPlaces {
			places = append(places, h.File)
		}
	}
	return places[1:]
}

// prefer has the next ranges fetched from a place, for as long as it has a user.
func (o *object) prefer(place revision.File) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if i := slices.IndexFunc(o.handles, func(h *Handle) bool { return h.File == place }); i >= 0 {
		last := len(o.handles) - 1
		o.handles[i], o.handles[last] = o.handles[last], o.handles[i]
	}
}

// streamFromAny is stream from the object's place. If that has gone or is closed, another user's may serve.
func (t *Table) streamFromAny(ctx context.Context, o *object, r prefetch.Request) (io.ReadCloser, error) {
	first := o.place()
	body, err := t.stream(ctx, first, r)
	if !origin.IsPermanent(err) {
		return body, err
	}
	for _, other := range o.otherPlaces(first) {
		body, otherErr := t.stream(ctx, other, r)
		if !origin.IsPermanent(otherErr) {
			o.prefer(other)
			return body, otherErr
		}
	}
	return nil, err
}

// stream makes one attempt at a range, from a peer if there is one.
func (t *Table) stream(ctx context.Context, f revision.File, r prefetch.Request) (io.ReadCloser, error) {
	traffic := &f.Revision.Traffic
	traffic.AtPeers.Enter()
	body := t.FromPeer(ctx, f, r)
	traffic.AtPeers.Leave()
	if body != nil {
		return peerMeter{t.newMeter(body, f.Revision, r.Bytes, true)}, nil
	}

	src, obj := t.Locate(f)
	traffic.AtSource.Enter()
	body, err := src.Read(ctx, obj, r.Offset, r.Bytes)
	traffic.AtSource.Leave()
	if errors.Is(err, origin.ErrChanged) {
		t.Sources.Changed(f.MountPath(), f.Version, false)
	}
	if err != nil && ctx.Err() == nil {
		t.noteTrouble(f.Revision.Source, err)
	}
	if err != nil {
		return nil, err
	}
	return t.newMeter(body, f.Revision, r.Bytes, false), nil
}

// A trouble is when a source last failed a request that can be tried again, and when it last asked for fewer.
type trouble struct{ failed, throttled time.Time }

func (t *Table) noteTrouble(source string, err error) {
	if origin.IsPermanent(err) {
		return
	}
	last := trouble{failed: time.Now()}
	_, last.throttled = t.Trouble(source)
	if refusal, ok := errors.AsType[*origin.Error](err); ok && refusal.Busy {
		last.throttled = last.failed
	}
	t.troubles.Store(source, last)
}

// Trouble says when a source last failed a request, and when it last asked for fewer.
func (t *Table) Trouble(source string) (failed, throttled time.Time) {
	stored, _ := t.troubles.Load(source)
	last, _ := stored.(trouble)
	return last.failed, last.throttled
}

// OriginBytes counts what has come from the sources.
func (t *Table) OriginBytes() int64 { return t.originBytes.Load() }

// Progress rises as bytes arrive, and once more when their range has ended.
func (t *Table) Progress() uint64 { return t.progress.Load() }

// A meter counts a body's bytes for its revision.
type meter struct {
	io.ReadCloser
	table    *Table
	revision *revision.Revision
	fromPeer bool
	left     int64
	untold   atomic.Int64 // Bytes that Arrived has yet to hear of.
	closed   atomic.Bool
}

// newMeter counts the range as at the disk, but for the time inside Read.
func (t *Table) newMeter(body io.ReadCloser, r *revision.Revision, bytes int64, fromPeer bool) *meter {
	r.Traffic.AtDisk.Enter()
	return &meter{ReadCloser: body, table: t, revision: r, fromPeer: fromPeer, left: bytes}
}

// tellEvery spares the node's books, which all fetches share, a call for each packet.
const tellEvery = 8 << 20

func (m *meter) Read(p []byte) (int, error) {
	traffic := &m.revision.Traffic
	sender := &traffic.AtSource
	if m.fromPeer {
		sender = &traffic.AtPeers
	}
	traffic.AtDisk.Leave()
	sender.Enter()
	n, err := m.ReadCloser.Read(p)
	sender.Leave()
	traffic.AtDisk.Enter()

	if m.fromPeer {
		traffic.PeerBytes.Add(int64(n))
	} else {
		traffic.OriginBytes.Add(int64(n))
		m.table.originBytes.Add(int64(n))
	}
	traffic.LastByte.Store(time.Now().UnixNano())
	m.table.progress.Add(1)
	m.left -= int64(n)
	if m.untold.Add(int64(n)) >= tellEvery || m.left <= 0 || err != nil {
		m.tell()
	}
	return n, err
}

func (m *meter) tell() {
	if n := m.untold.Swap(0); n > 0 {
		m.table.Arrived(m.revision, n, m.fromPeer)
	}
}

func (m *meter) Close() error {
	if !m.closed.Swap(true) {
		m.revision.Traffic.AtDisk.Leave()
	}
	m.tell()
	return m.ReadCloser.Close()
}

// A peerMeter passes on what a peer's body tells the queue.
type peerMeter struct{ *meter }

func (m peerMeter) Patient() bool {
	body, ok := m.ReadCloser.(interface{ Patient() bool })
	return ok && body.Patient()
}
