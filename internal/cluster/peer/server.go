// Package peer moves blocks between nodes.
//
// A node asks for whole blocks of one file of one revision. The answer is a frame
// for each, and a beat now and then while the next is still on its way:
//
//	| 1 | xxhash: 8 bytes, little-endian | the block |      | 0 |
//
// Peers hold the cluster's token and are trusted: the hash catches damage, not lies.
package peer

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/util/httpjson"
)

// Route is where a Server is mounted.
const Route = "/v1/blocks"

const (
	blockSize = 1 << 20
	stripe    = 8 << 20 // The unit that is shared out, and the most in one request.

	frameBeat  = 0
	frameBlock = 1
	beatEvery  = 250 * time.Millisecond

	maxRanges  = 256 // Being sent at once. Beyond it, peers go elsewhere.
	sendBytes  = 32 << 10
	writeLimit = 30 * time.Second
)

var (
	errBadRange = httpjson.Errorf(http.StatusBadRequest,
		"offset and bytes must name whole blocks of %d bytes within size, and at most %d bytes", blockSize, stripe)
	errBusy = httpjson.Errorf(http.StatusTooManyRequests, "this node is at its limit of %d ranges being sent; ask another", maxRanges)
	errLost = errors.New("the block did not arrive")
)

var sendBuffers = sync.Pool{New: func() any { return new([sendBytes]byte) }}

// A Server serves a store's blocks.
type Server struct {
	Store  *store.Store
	ranges atomic.Int32
	served atomic.Int64
}

// Served counts the bytes sent so far.
func (s *Server) Served() int64 { return s.served.Load() }

// ServeHTTP implements http.Handler.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	number := func(name string) int64 {
		n, err := strconv.ParseInt(query.Get(name), 10, 62)
		if err != nil {
			return -1
		}
		return n
	}
	ref := store.Ref{Model: query.Get("model"), Revision: query.Get("revision"), File: query.Get("file"), Size: number("size")}
	off, n := number("offset"), number("bytes")
	if !isWholeBlocks(off, n, ref.Size) {
		httpjson.Reply(w, nil, errBadRange)
		return
	}
	defer s.ranges.Add(-1)
	if s.ranges.Add(1) > maxRanges {
		httpjson.Reply(w, nil, errBusy)
		return
	}
	httpjson.Protect(r)
	clear(r.Header) // So that a range keeps little memory while it waits.
	blocks, err := s.Store.OpenForPeer(ref, off, n, query.Has("fill"))
	if errors.Is(err, fs.ErrNotExist) {
		err = httpjson.Errorf(http.StatusNotFound, "this node does not have those blocks; ask another, or the source")
	}
	if err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	defer blocks.Close()
	w.Header().Set("Content-Type", "application/octet-stream")
	for end := off + n; off < end; off += blockSize {
		if s.send(w, r, blocks, off, min(blockSize, end-off)) != nil {
			return // The body ends early, and the peer goes elsewhere.
		}
	}
}

// isWholeBlocks reports whether n bytes at off are at most a stripe of a file's blocks. Its last block may be short.
func isWholeBlocks(off, n, size int64) bool {
	inFile := off >= 0 && n > 0 && off+n <= size
	endsABlock := n%blockSize == 0 || off+n == size
	return inFile && n <= stripe && off%blockSize == 0 && endsABlock
}

func (s *Server) send(w http.ResponseWriter, r *http.Request, blocks *store.PeerRange, off, n int64) error {
	control := http.NewResponseController(w)
	hold := blocks.Hold(off)
	defer hold.Release()
	// A paused peer must not hold the file for ever. The wait for the source does not count.
	allowWrite := func() { _ = control.SetWriteDeadline(time.Now().Add(writeLimit)) }
	for !hold.Ready() {
		allowWrite()
		if _, err := w.Write([]byte{frameBeat}); err != nil || control.Flush() != nil {
			return errLost
		}
		select {
		case <-hold.Filled():
		case <-time.After(beatEvery):
		case <-blocks.Ended():
			if !hold.Ready() {
				return errLost
			}
		case <-r.Context().Done():
			return errLost
		}
	}
	allowWrite()
	if _, err := w.Write(binary.LittleEndian.AppendUint64([]byte{frameBlock}, blocks.Sum(off))); err != nil {
		return err
	}
	buf := sendBuffers.Get().(*[sendBytes]byte)
	defer sendBuffers.Put(buf)
	sent, err := io.CopyBuffer(struct{ io.Writer }{w}, io.NewSectionReader(hold, off, n), buf[:])
	s.served.Add(sent)
	if err == nil && sent < n {
		return errLost
	}
	return err
}
