package s3stub

import (
	"context"
	"net/http"
	"sync"
	"time"

	"stoke.dev/stoke/internal/sim/synth"
)

// A Shape is how slow the server is. Zero values mean no limit.
type Shape struct {
	FirstByte     time.Duration // Before every answer.
	PerConnection int64         // Bytes a second.
	Total         int64         // Bytes a second, over all connections.
	StallEvery    int           // One GET in this many stalls, by turns before its body and in the middle,
	StallFor      time.Duration // for this long.
}

// Typical is an object store as one machine with a modest network sees it.
var Typical = Shape{FirstByte: 30 * time.Millisecond, PerConnection: 80e6, Total: 400e6}

// catchUp is how much lateness a limiter makes up for, as a socket's buffer would.
const catchUp = 10 * time.Millisecond

type limiter struct {
	mu   sync.Mutex
	next time.Time
}

// wait returns when n more bytes have had time to cross the wire.
func (l *limiter) wait(ctx context.Context, n int, rate int64) {
	if rate == 0 {
		return
	}
	l.mu.Lock()
	if earliest := time.Now().Add(-catchUp); l.next.Before(earliest) {
		l.next = earliest
	}
	l.next = l.next.Add(time.Duration(int64(n) * int64(time.Second) / rate))
	due := l.next
	l.mu.Unlock()
	sleep(ctx, time.Until(due))
}

func sleep(ctx context.Context, d time.Duration) {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
}

func (s *Server) send(ctx context.Context, w http.ResponseWriter, record *Request, c synth.Content, off, n int64, shape Shape) {
	stallAt := int64(-1)
	s.with(func() {
		record.Offset = off
		s.gets++
		if shape.StallEvery > 0 && s.gets%shape.StallEvery == 0 {
			stallAt = int64(s.gets/shape.StallEvery%2) * n / 2
		}
	})
	connection := limiter{next: time.Now()}
	var sent int64
	for piece := range c.Pieces(off, n) {
		if stallAt >= 0 && sent+int64(len(piece)) > stallAt {
			stallAt = -1
			sleep(ctx, shape.StallFor)
		}
		connection.wait(ctx, len(piece), shape.PerConnection)
		if ctx.Err() != nil {
			return
		}
		s.wire.wait(ctx, len(piece), shape.Total)
		// Counted before the write, so that whoever has the bytes finds them counted.
		sent += int64(len(piece))
		s.with(func() { record.Bytes = sent })
		if _, err := w.Write(piece); err != nil {
			return
		}
	}
}
