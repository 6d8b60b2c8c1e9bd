package prefetch

import (
	"context"
	"io"
	"time"

	"stoke.dev/stoke/cache"
)

// A Source is where one blob's bytes come from, and where its room does.
type Source struct {
	// Origin names the server. Sources that share it share a lane: its slots, its pace
	// and its throttling.
	Origin string

	// Read makes one attempt to stream a range. An error is retried. Its methods,
	// if it has them, can say more:
	//
	//	Permanent() bool                   A retry is pointless.
	//	Throttled() (time.Duration, bool)  The server asks for fewer requests, and perhaps for a pause.
	//	Alone() bool                       That pause is only for this blob.
	//	Down() bool                        That pause is for an outage, so the patience runs on.
	//	Whole() bool                       The server sends no ranges, only the whole blob.
	//
	// A body with a method Patient() that returns true is slow for a good reason,
	// and is hedged only after a long silence.
	Read func(ctx context.Context, r Request) (io.ReadCloser, error)

	// Fill reserves blocks [lo, hi), as cache.Blob.Fill does, making room if it can.
	Fill func(lo, hi int, class Class) (*cache.Writer, error)

	// Fetched, if set, is told of each range when it ends.
	Fetched func(Transfer)
}

// A Request is one attempt at a range. It never crosses a multiple of the full
// range size, unless the source has asked to send the whole blob.
type Request struct {
	Offset, Bytes int64
	Class         Class
	Hedge         bool // Another attempt at it is crawling.
}

// A Transfer is one range that was asked for.
type Transfer struct {
	Class         Class
	Offset, Bytes int64 // Bytes counts what arrived.
	Start, End    time.Time
}
