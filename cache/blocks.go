package cache

import (
	"iter"
	"slices"
)

type state uint8

const (
	absent    state = iota
	reserved        // Counted as disk in use, but not vouched for: being written, or left over.
	unchecked       // Has a hash, and must match it before it is read.
	readable
)

type block struct {
	sum     uint64 // xxhash, if unchecked or readable. Never zero.
	used    uint32 // The cache's clock when it last landed or was held.
	state   state
	drained bool // A reader has reached its end.
	paged   bool // This process wrote or checked it through the page cache.
}

const chunkBlocks = 256

// A blockMap takes memory only for the chunks of a file that have a block which is not
// absent, so the header of a huge file costs no more than a small file does.
type blockMap struct {
	count  int
	chunks [][]block
}

func (m *blockMap) get(i int) block {
	if found := m.find(i); found != nil {
		return *found
	}
	return block{}
}

// find gives nil for a block of a chunk that is all absent.
func (m *blockMap) find(i int) *block {
	chunk := i / chunkBlocks
	if chunk >= len(m.chunks) || m.chunks[chunk] == nil {
		return nil
	}
	return &m.chunks[chunk][i%chunkBlocks]
}

func (m *blockMap) put(i int, value block) {
	chunk := i / chunkBlocks
	for len(m.chunks) <= chunk {
		m.chunks = append(m.chunks, nil)
	}
	if m.chunks[chunk] == nil {
		m.chunks[chunk] = make([]block, min(chunkBlocks, m.count-chunk*chunkBlocks))
	}
	m.chunks[chunk][i%chunkBlocks] = value
	isPresent := func(other block) bool { return other.state != absent }
	if value.state == absent && !slices.ContainsFunc(m.chunks[chunk], isPresent) {
		m.chunks[chunk] = nil
	}
}

// hashed yields, in order, the blocks that are unchecked or readable.
func (m *blockMap) hashed() iter.Seq2[int, block] {
	return func(yield func(int, block) bool) {
		for chunk, blocks := range m.chunks {
			for i, value := range blocks {
				if value.state >= unchecked && !yield(chunk*chunkBlocks+i, value) {
					return
				}
			}
		}
	}
}
