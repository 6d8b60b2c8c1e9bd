package origin

import (
	"errors"
	"io/fs"
	"net/http"
	"strconv"
	"time"
)

// ErrChanged means that the source no longer has the version asked for.
var ErrChanged error = &Error{Cause: "the object changed at the source; open it again to get the new version", Final: true}

// An Error is a failure that the source could explain.
type Error struct {
	Cause string        // What happened and what to do, on one line.
	Code  string        // A Hub's name for it, if it is one of those below.
	Final bool          // Asking again now cannot help.
	Busy  bool          // The source asks for fewer requests,
	After time.Duration // and perhaps for none until this has passed.

	Outage    bool // The source is Busy because it is down. That is no rate limit, so nobody waits it out.
	OneFile   bool // The delay is only for requests about the same file.
	WholeOnly bool // The server ignores Range, so ask for the whole object.
}

// The codes.
const (
	RepoNotFound     = "RepoNotFound" // Or it is private.
	RevisionNotFound = "RevisionNotFound"
	GatedRepo        = "GatedRepo"
)

func (e *Error) Error() string { return e.Cause }

// Is makes a missing repo or revision an fs.ErrNotExist.
func (e *Error) Is(target error) bool {
	return target == fs.ErrNotExist && (e.Code == RepoNotFound || e.Code == RevisionNotFound)
}

// IsRateLimit reports whether the source is up, and has said how long to wait.
func (e *Error) IsRateLimit() bool { return e.Busy && !e.Outage && e.After > 0 }

// Permanent reports whether a retry is pointless.
func (e *Error) Permanent() bool { return e.Final }

// Throttled reports whether the source asked for a pause, and how long.
func (e *Error) Throttled() (time.Duration, bool) { return e.After, e.Busy }

// Down reports whether that pause is for an outage.
func (e *Error) Down() bool { return e.Outage }

// Alone reports whether that pause is only for the one file.
func (e *Error) Alone() bool { return e.OneFile }

// Whole reports whether the object can be had only in one piece.
func (e *Error) Whole() bool { return e.WholeOnly }

// maxWithoutRanges is the largest object that is taken from a server that ignores Range.
// A reader of a larger one would wait for all that comes before its bytes.
const maxWithoutRanges = 64 << 20

// NoRanges is the error for a server that answers a range of obj with all of it.
func NoRanges(where string, obj Object) error {
	cause := where + ": the server ignores Range, which Stoke needs for a file over 64 MiB; check it, and any proxy before it"
	return &Error{Cause: cause, Final: obj.Size > maxWithoutRanges, WholeOnly: obj.Size <= maxWithoutRanges}
}

// Delay reads a Retry-After, in seconds or as a date. It is zero if the text is neither.
func Delay(text string, now time.Time) time.Duration {
	if seconds, err := strconv.ParseUint(text, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if until, err := http.ParseTime(text); err == nil {
		return max(0, until.Sub(now))
	}
	return 0
}

// IsPermanent reports whether err says that a retry is pointless.
func IsPermanent(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Final
}
