package peer

import (
	"context"
	"encoding/binary"
	"io"
	"log/slog"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/prefetch"
)

const content = "weights"

// A slowPeer beats for a while, as one does that waits for the source, and then sends its block.
type slowPeer time.Duration

func (wait slowPeer) RoundTrip(r *http.Request) (*http.Response, error) {
	in, out := io.Pipe()
	context.AfterFunc(r.Context(), func() { out.Close() })
	go func() {
		defer out.Close()
		for began := time.Now(); time.Since(began) < time.Duration(wait); time.Sleep(beatEvery) {
			if _, err := out.Write([]byte{frameBeat}); err != nil {
				return
			}
		}
		_, _ = out.Write(append(binary.LittleEndian.AppendUint64([]byte{frameBlock}, xxhash.Sum64String(content)), content...))
	}()
	return &http.Response{StatusCode: http.StatusOK, Body: in}, nil
}

func readFrom(ctx context.Context, peer slowPeer) (text string, failures int64) {
	r := &Router{Client: &http.Client{Transport: peer}, Log: slog.New(slog.DiscardHandler)}
	size := int64(len(content))
	body := r.open(ctx, api.Peer{URL: "http://peer"}, store.Ref{Size: size}, prefetch.Request{Bytes: size}, true)
	got, _ := io.ReadAll(body)
	body.Close()
	time.Sleep(beatEvery) // For the peer to notice.
	return string(got), r.Status().Failures
}

func TestAPeerMayWaitForASlowSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if got, failures := readFrom(t.Context(), slowPeer(time.Minute)); got != content || failures != 0 {
			t.Errorf("got %q, and %d failures", got, failures)
		}
	})
}

func TestAPeerThatIsGivenUpAfterALongWaitIsShunned(t *testing.T) {
	for wait, want := range map[time.Duration]int64{time.Second: 0, 9 * time.Second: 1} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			defer cancel()
			if _, failures := readFrom(ctx, slowPeer(time.Hour)); failures != want {
				t.Errorf("%d failures after %v", failures, wait)
			}
		})
	}
}
