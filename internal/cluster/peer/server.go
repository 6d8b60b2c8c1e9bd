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

	maxLoans   = 256 // Bounds memory. Beyond it, peers go elsewhere.
	writeLimit = 30 * time.Second
)

var sendBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// A Server lends a store's blocks.
type Server struct {
	Store  *store.Store
	loans  atomic.Int32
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
	if off < 0 || n <= 0 || n > stripe || off+n > ref.Size || off%blockSize != 0 || n%blockSize != 0 && off+n != ref.Size {
		httpjson.Reply(w, nil, httpjson.Errorf(http.StatusBadRequest, "offset and bytes must name whole blocks of %d bytes within size, and at most %d bytes", blockSize, stripe))
		return
	}
	defer s.loans.Add(-1)
	if s.loans.Add(1) > maxLoans {
		httpjson.Reply(w, nil, httpjson.Errorf(http.StatusTooManyRequests, "this node is serving %d ranges already; ask another", maxLoans))
		return
	}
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

var errLost = errors.New("the block did not arrive")

func (s *Server) send(w http.ResponseWriter, r *http.Request, blocks *store.PeerRange, off, n int64) error {
	hold, control := blocks.Hold(off), http.NewResponseController(w)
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
	buf := sendBuffers.Get().(*[128 << 10]byte)
	defer sendBuffers.Put(buf)
	sent, err := io.CopyBuffer(struct{ io.Writer }{w}, io.NewSectionReader(blocks.Local(), off, n), buf[:])
	if s.served.Add(sent); err == nil && sent < n {
		return errLost
	}
	return err
}
