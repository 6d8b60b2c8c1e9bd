package service

import (
	"errors"
	"fmt"
	"io/fs"

	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/origin"
)

// A Kind says why a call failed. Each adapter has one table from kinds to its own codes.
type Kind int

// The kinds.
const (
	Invalid      Kind = iota + 1 // The request is wrong, whatever the node holds.
	Forbidden                    // The caller lacks the role.
	NotFound                     // There is no such model, file, device or process.
	Conflict                     // The model is in use, or is there already.
	TooLarge                     // The request is past a limit on its size.
	Busy                         // The node is at a limit that its callers share.
	NoSpace                      // It does not fit on the disk, or in memory.
	Unavailable                  // The same call can work later.
	SourceFailed                 // The source failed, or its model is broken.
)

// An Error names its cause and its fix.
type Error struct {
	Kind Kind
	Text string
}

func (e *Error) Error() string { return e.Text }

func errorf(kind Kind, format string, args ...any) error {
	return &Error{kind, fmt.Sprintf(format, args...)}
}

var kindOfStore = map[refusal.Kind]Kind{
	refusal.NotFound: NotFound, refusal.Invalid: Invalid, refusal.Ambiguous: Invalid, refusal.Conflict: Conflict,
	refusal.NoSpace: NoSpace, refusal.Unsettled: Unavailable, refusal.Incomplete: SourceFailed,
}

var kindOfMemory = map[gpuload.Kind]Kind{
	gpuload.NotFound: NotFound, gpuload.Invalid: Invalid, gpuload.Conflict: Conflict, gpuload.NoRoom: NoSpace,
}

// classify makes an *Error of an error from the store, the memory tiers or a source.
func classify(err error) error {
	if err == nil {
		return nil
	}
	if own, ok := errors.AsType[*Error](err); ok {
		return own
	}
	if found, ok := errors.AsType[*refusal.Error](err); ok {
		return &Error{kindOfStore[found.Kind], found.Text}
	}
	if found, ok := errors.AsType[*gpuload.Error](err); ok {
		return &Error{kindOfMemory[found.Kind], found.Text}
	}
	if failure, ok := errors.AsType[*origin.Error](err); ok && errors.Is(failure, fs.ErrNotExist) {
		return &Error{NotFound, err.Error()}
	}
	return &Error{SourceFailed, err.Error()}
}
