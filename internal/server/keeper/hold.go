package keeper

import (
	"context"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/fusefs"
)

// A hold is one that the daemon keeps for the keeper.
type hold struct {
	s      *session
	id     uint64
	pieces []fusefs.Piece
}

func takeHold(ctx context.Context, s *session, await message) (*hold, error) {
	answer, err := s.call(ctx, await)
	if err != nil {
		return nil, err
	}
	if !s.hold() {
		return nil, errGone
	}
	h := &hold{s: s, id: answer.ID}
	if answer.Pieces == nil {
		h.pieces = []fusefs.Piece{{Size: int(await.N)}}
	}
	for _, place := range answer.Pieces {
		piece := fusefs.Piece{Size: place.Size}
		if !place.InFile {
			if !isWithin(place.Offset, int64(place.Size), int64(len(s.memory))) {
				h.Release()
				return nil, errBadAnswer
			}
			piece.Bytes = s.memory[place.Offset:][:place.Size]
		}
		h.pieces = append(h.pieces, piece)
	}
	return h, nil
}

// Pieces implements fusefs.Located.
func (h *hold) Pieces() []fusefs.Piece { return h.pieces }

// Intact implements fusefs.Hold.
func (h *hold) Intact(readErr error) bool {
	if !slices.ContainsFunc(h.pieces, func(piece fusefs.Piece) bool { return piece.Bytes == nil }) {
		return true
	}
	ctx, cancel := context.WithTimeout(context.Background(), writeLimit)
	defer cancel()
	m, err := h.s.call(ctx, message{Op: opIntact, Of: h.id, Failed: readErr != nil})
	return err == nil && !m.Failed
}

// Release implements fusefs.Hold.
func (h *hold) Release() {
	h.s.holds.Done()
	h.s.end(h.id)
}

// mapMemory maps the daemon's shared memory. The mapping outlives a daemon that dies.
func (s *session) mapMemory(files []*os.File) error {
	if len(files) != 1 || s.memory != nil {
		return errNotProtocol
	}
	info, err := files[0].Stat()
	if err == nil {
		s.memory, err = unix.Mmap(int(files[0].Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED)
	}
	if err != nil {
		return errors.Join(errors.New("cannot map the daemon's buffers"), err)
	}
	return nil
}

// unmapMemory comes after the session's last hold.
func (s *session) unmapMemory() {
	_ = unix.Munmap(s.memory) // It fails only if there is none.
}
