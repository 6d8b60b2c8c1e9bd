// Package refusal is the engine's error for a request that the one who asked can put right.
package refusal

import (
	"errors"
	"fmt"
)

// A Kind says how a request was at fault.
type Kind int

// The kinds.
const (
	NotFound Kind = iota + 1
	Invalid
	Ambiguous
	Conflict
	NoSpace
	Unsettled
	Incomplete
)

// An Error is a refusal. Its text names the cause and the fix.
type Error struct {
	Kind Kind
	Text string
}

func (e *Error) Error() string { return e.Text }

// New makes a refusal, with its text as fmt.Sprintf gives it.
func New(kind Kind, format string, args ...any) error {
	return &Error{kind, fmt.Sprintf(format, args...)}
}

// Is reports whether err is a refusal of this kind.
func Is(err error, kind Kind) bool {
	found, ok := errors.AsType[*Error](err)
	return ok && found.Kind == kind
}
