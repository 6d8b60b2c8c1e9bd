package hubstub

import (
	"fmt"
	"math"
	"net/http"
	"time"
)

// The Hub's rate limits, which are separate.
const (
	API       = "api"       // Calls under /api.
	Resolvers = "resolvers" // Calls for a file, or for its link.
)

type limit struct {
	quota, left int
	window      time.Duration
	resets      time.Time
}

// Limit lets a bucket take so many more calls, and then answer 429 until window
// has passed. After that it has no limit.
func (h *Hub) Limit(bucket string, calls int, window time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.limits[bucket] = &limit{quota: calls, left: calls, window: window, resets: time.Now().Add(window)}
}

// admit counts a call against its bucket, and tells the client what is left.
func (h *Hub) admit(w http.ResponseWriter, bucket string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.limits[bucket]
	if l == nil || time.Now().After(l.resets) {
		return true
	}
	admitted := l.left > 0
	if admitted {
		l.left--
	}
	w.Header().Set("RateLimit", fmt.Sprintf("%q;r=%d;t=%.0f", bucket, l.left, math.Ceil(time.Until(l.resets).Seconds())))
	w.Header().Set("RateLimit-Policy", fmt.Sprintf(`"fixed window";%q;q=%d;w=%.0f`, bucket, l.quota, l.window.Seconds()))
	return admitted
}
