package peer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

const (
	frameLimit = 2 * time.Second // For a beat, or for the whole of a block once it has begun.

	// A peer that beats is waiting for the source, and only this node's queue ends that wait.
	// If the queue cancels a wait that has lasted this long, the peer counts as slow.
	longWait = 5 * time.Second
)

var (
	errSlow    = errors.New("it is silent or too slow")
	errDamaged = errors.New("a block fails its hash; run `stoke verify` on that node")

	blockBuffers = sync.Pool{New: func() any { return new([blockSize]byte) }}
)

// A body hands out a peer's blocks, each only after it has matched its hash.
type body struct {
	router  *Router
	peer    api.Peer
	filling bool
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	awaited time.Time // When the wait for the next block began, or zero.
	in      io.ReadCloser
	buf     *[blockSize]byte
	ready   []byte
	skip    int64 // The bytes of the first block that were not asked for.
	off     int64 // Of the next block.
	end     int64 // Of what was asked for.
	size    int64 // Of the file.
}

// open gives nil if the peer cannot serve the range.
func (r *Router) open(ctx context.Context, p api.Peer, ref store.Ref, req prefetch.Request, fill bool) io.ReadCloser {
	b := &body{router: r, peer: p, filling: fill, skip: req.Offset % blockSize, end: req.Offset + req.Bytes, size: ref.Size}
	b.off = req.Offset - b.skip
	query := url.Values{
		"model": {ref.Model}, "revision": {ref.Revision}, "file": {ref.File}, "size": {strconv.FormatInt(ref.Size, 10)},
		"offset": {strconv.FormatInt(b.off, 10)}, "bytes": {strconv.FormatInt(b.end-b.off, 10)},
	}
	if fill {
		query.Set("fill", "1")
	}
	b.ctx, b.cancel = context.WithCancelCause(ctx)
	b.timer = time.AfterFunc(frameLimit, func() { b.cancel(errSlow) })
	defer b.timer.Stop()
	get, err := http.NewRequestWithContext(b.ctx, http.MethodGet, p.URL+Route+"?"+query.Encode(), nil)
	var resp *http.Response
	if err == nil {
		get.Header.Set("Authorization", "Bearer "+r.Token)
		resp, err = r.Client.Do(get)
	}
	err = origin.WithoutURL(err)
	if err == nil && resp.StatusCode == http.StatusOK {
		b.in = resp.Body
		b.buf = blockBuffers.Get().(*[blockSize]byte)
		return b
	}
	if err == nil {
		_, _ = io.CopyN(io.Discard, resp.Body, 4096) // To its end, so that the connection is kept.
		resp.Body.Close()
		if resp.StatusCode != http.StatusNotFound && resp.StatusCode != http.StatusTooManyRequests {
			err = fmt.Errorf("it answered %s", resp.Status)
		}
	}
	if err != nil {
		_ = b.fail(err)
	}
	b.cancel(nil)
	return nil
}

// fail shuns the peer, unless this node cancelled the request before it had waited long.
func (b *body) fail(err error) error {
	cause := context.Cause(b.ctx)
	waitedLong := !b.awaited.IsZero() && time.Since(b.awaited) > longWait
	switch {
	case errors.Is(cause, errSlow), cause != nil && waitedLong:
		err = errSlow
	case cause != nil:
		return err
	}
	b.router.shun(b.peer, err)
	return fmt.Errorf("peer %s: %w", b.peer.Node, err)
}

// Patient tells the queue that a peer which is waiting for the source is no
// reason to hedge: this node would only wait for the same source.
func (b *body) Patient() bool { return b.filling }

func (b *body) Read(p []byte) (int, error) {
	if len(b.ready) == 0 {
		if b.off >= b.end {
			return 0, io.EOF
		}
		if err := b.next(); err != nil {
			return 0, b.fail(err)
		}
	}
	n := copy(p, b.ready)
	b.ready = b.ready[n:]
	b.router.bytes.Add(int64(n))
	return n, nil
}

func (b *body) next() error {
	defer b.timer.Stop()
	var head [9]byte
	b.awaited = time.Now()
	for head[0] != frameBlock {
		b.timer.Reset(frameLimit)
		if _, err := io.ReadFull(b.in, head[:1]); err != nil {
			return errors.New("its answer broke off")
		}
		if head[0] > frameBlock {
			return errSlow
		}
	}
	b.timer.Reset(frameLimit)
	block := b.buf[:min(blockSize, b.size-b.off)]
	for _, part := range [][]byte{head[1:], block} {
		if _, err := io.ReadFull(b.in, part); err != nil {
			return errors.New("its answer broke off")
		}
	}
	if max(xxhash.Sum64(block), 1) != binary.LittleEndian.Uint64(head[1:]) { // The cache keeps 0 for "no hash".
		return errDamaged
	}
	b.ready = block[b.skip:]
	b.skip = 0
	b.off += blockSize
	return nil
}

func (b *body) Close() error {
	if b.off >= b.end {
		b.timer.Reset(beatEvery)
		_, _ = io.CopyN(io.Discard, b.in, 1) // To its end, so that the connection is kept.
		b.timer.Stop()
	}
	defer b.cancel(nil)
	blockBuffers.Put(b.buf)
	return b.in.Close()
}
