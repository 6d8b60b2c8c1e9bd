package kvfile

// One wrong byte can make a branch page of bbolt's lead back to itself. bbolt then
// descends until memory runs out, which nothing can recover from. A branch page is:
//
//	| id: 8 | flags: 2 | count: 2 | overflow: 4 | count times: key position: 4, key size: 4, child: 8 |

import (
	"encoding/binary"
	"errors"
	"os"
)

const (
	branchFlags = 1
	pageHead    = 16
	branchEntry = 16
)

// checkLoops refuses a file in which any branch page is its own descendant.
func checkLoops(path string, pageSize int) error {
	file, err := os.ReadFile(path)
	if err != nil || pageSize < pageHead {
		return errors.Join(err, errPanic)
	}
	const entered, left = 1, 2
	state, order := make([]byte, len(file)/pageSize), binary.NativeEndian
	var loops func(id uint64) bool
	loops = func(id uint64) bool {
		if id >= uint64(len(state)) || state[id] != 0 {
			return id < uint64(len(state)) && state[id] == entered
		}
		state[id] = entered
		if page := file[int(id)*pageSize:]; order.Uint64(page) == id && order.Uint16(page[8:]) == branchFlags {
			for i := range min(int(order.Uint16(page[10:])), (len(page)-pageHead)/branchEntry) {
				if loops(order.Uint64(page[pageHead+i*branchEntry+8:])) {
					return true
				}
			}
		}
		state[id] = left
		return false
	}
	for id := range state {
		if loops(uint64(id)) {
			return errors.New("its pages form a loop")
		}
	}
	return nil
}
