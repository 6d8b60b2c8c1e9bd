package keeper

// With no daemon there are no holds, and anything may be happening to a cache file. So
// each block is copied first, and the copy is checked against the hash that came with the file.

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/fusefs"
)

// copiesAtOnce bounds the keeper's memory. A READ spans at most two of the cache's blocks.
const copiesAtOnce = 12

var blockBuffers = sync.Pool{New: func() any { return new([]byte) }}

// copied is a hold that carries its bytes. As an error, it ends a wait whose bytes were found without the daemon.
type copied struct {
	k       *Keeper
	buffers []*[]byte
	pieces  []fusefs.Piece
}

func (*copied) Error() string            { return "the bytes were cached already" }
func (*copied) Intact(error) bool        { return true }
func (c *copied) Pieces() []fusefs.Piece { return c.pieces }

func (c *copied) Release() {
	for _, buffer := range c.buffers {
		blockBuffers.Put(buffer)
	}
	<-c.k.copying
}

// copy reads cached bytes with no hold, or gives nil.
func (f *file) copy(off, n int64) *copied {
	f.mu.Lock()
	local, sums, size, block := f.local, f.sums, f.size, f.block
	f.mu.Unlock()
	if sums == nil || block <= 0 {
		return nil
	}
	first := off / block
	hashes := readHashes(sums, first, (off+n+block-1)/block)
	if hashes == nil || slices.Contains(hashes, 0) { // A block is not cached.
		return nil
	}

	f.k.copying <- struct{}{}
	c := &copied{k: f.k}
	for i, want := range hashes {
		start := (first + int64(i)) * block
		bytes := c.addBuffer(min(block, size-start))
		if _, err := local.ReadAt(bytes, start); err != nil || max(xxhash.Sum64(bytes), 1) != want {
			c.Release()
			return nil
		}
		bytes = bytes[max(0, off-start):min(int64(len(bytes)), off+n-start)]
		c.pieces = append(c.pieces, fusefs.Piece{Size: len(bytes), Bytes: bytes})
	}
	return c
}

func (c *copied) addBuffer(size int64) []byte {
	buffer := blockBuffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], int(size))[:size]
	c.buffers = append(c.buffers, buffer)
	return *buffer
}

// readHashes gives those of blocks [lo, hi), or nil.
func readHashes(sums *os.File, lo, hi int64) []uint64 {
	raw := make([]byte, 8*(hi-lo))
	if _, err := sums.ReadAt(raw, 8*lo); err != nil {
		return nil
	}
	var hashes []uint64
	for word := range slices.Chunk(raw, 8) {
		hashes = append(hashes, binary.LittleEndian.Uint64(word))
	}
	return hashes
}
