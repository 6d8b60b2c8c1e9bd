package peer

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/prefetch"
)

const (
	shunFor   = 30 * time.Second // After a failure, so that a bad peer costs one timeout, not one a range.
	maxProbes = 3                // Peers asked for a range that they may not have.

	// Between two questions to the hint service about one revision.
	shortestPause = 10 * time.Millisecond
	longestPause  = 500 * time.Millisecond
	forgetAfter   = 2 * time.Second
)

// A Router chooses the node to read each range from. It is safe for concurrent use.
type Router struct {
	Self        string // This node's name.
	ServesPeers bool   // Other nodes can read from this one.
	Token       string
	Client      *http.Client
	Find        func(context.Context, api.PeersRequest) []api.Peer // It answers quickly, if only with nothing.
	Log         *slog.Logger

	requests, bytes, failures atomic.Int64

	mu      sync.Mutex // Guards the fields below.
	swarms  map[api.PeersRequest]*swarm
	shunned map[string]time.Time // By URL.
}

// A swarm is the last answer about one revision.
type swarm struct {
	peers       []api.Peer
	began, next time.Time
	asking      chan struct{} // Closed when the answer under way is in.
}

// Status counts what has been received.
func (r *Router) Status() api.PeerStatus {
	return api.PeerStatus{Requests: r.requests.Load(), Bytes: r.bytes.Load(), Failures: r.failures.Load()}
}

// Read is a store.PeerReader.
//
// A node that has the whole model is asked first. Among nodes that are fetching it
// together, each stripe has an owner by rendezvous hashing, who gets it from the
// source for all. A node only ever waits for one that ranks above it for that
// stripe, so none can wait in a circle, however their views differ. Before it goes
// to the source, the owner asks those who began earlier whether they have it already.
func (r *Router) Read(ctx context.Context, ref store.Ref, req prefetch.Request) io.ReadCloser {
	crossesAStripe := req.Offset%stripe+req.Bytes > stripe // It is a whole file, from a source that has no ranges.
	if req.Hedge || crossesAStripe {
		return nil
	}
	rank := func(node string) uint64 {
		return xxhash.Sum64(fmt.Append(nil, node, "\x00", ref.Revision, ref.File, req.Offset/stripe))
	}
	byRank := func(a, b api.Peer) int { return cmp.Compare(rank(b.Node), rank(a.Node)) }
	var holders, owners, others []api.Peer
	for _, p := range r.peers(ctx, api.PeersRequest{Node: r.Self, Model: ref.Model, Revision: ref.Revision}) {
		ranksAbove := !r.ServesPeers || rank(p.Node) > rank(r.Self)
		switch {
		case p.Complete:
			holders = append(holders, p)
		case p.Fetching && req.Class != prefetch.Lent && ranksAbove:
			owners = append(owners, p)
		default:
			others = append(others, p)
		}
	}
	slices.SortFunc(holders, byRank)
	slices.SortFunc(owners, byRank)
	for i, group := range [][]api.Peer{holders, owners, others} {
		if body := r.openAny(ctx, group, ref, req, i == 1); body != nil {
			return body
		}
	}
	return nil
}

// Among gives a reader of these peers alone, for what has no source. A hedge goes to them too, in the other order.
func (r *Router) Among(peers []api.Peer) store.PeerReader {
	return func(ctx context.Context, ref store.Ref, req prefetch.Request) io.ReadCloser {
		group := slices.Clone(peers)
		if req.Hedge {
			slices.Reverse(group)
		}
		return r.openAny(ctx, group, ref, req, false)
	}
}

// openAny asks the first few peers of a group that have not failed. It may change the group.
func (r *Router) openAny(ctx context.Context, group []api.Peer, ref store.Ref, req prefetch.Request, fill bool) io.ReadCloser {
	group = slices.DeleteFunc(group, r.isShunned)
	for _, p := range group[:min(len(group), maxProbes)] {
		if body := r.open(ctx, p, ref, req, fill); body != nil {
			r.requests.Add(1)
			return body
		}
	}
	return nil
}

// peers asks often at first, when nodes that start together are still arriving.
// Only the first ranges of a load wait for the answer.
func (r *Router) peers(ctx context.Context, key api.PeersRequest) []api.Peer {
	s, firstAnswer := r.refresh(key)
	if firstAnswer != nil {
		select {
		case <-firstAnswer:
		case <-ctx.Done():
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return s.peers
}

// refresh asks about a revision again if that is due. The channel is nil once there has been an answer.
func (r *Router) refresh(key api.PeersRequest) (s *swarm, firstAnswer <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(r.swarms, func(_ api.PeersRequest, s *swarm) bool { return s.asking == nil && now.Sub(s.next) > forgetAfter })
	if r.swarms == nil {
		r.swarms = map[api.PeersRequest]*swarm{}
	}
	s = r.swarms[key]
	if s == nil {
		s = &swarm{began: now}
		r.swarms[key] = s
	}
	if s.asking == nil && now.After(s.next) {
		s.asking = make(chan struct{})
		go r.ask(key, s)
	}
	if s.next.IsZero() {
		return s, s.asking
	}
	return s, nil
}

func (r *Router) ask(key api.PeersRequest, s *swarm) {
	peers := r.Find(context.Background(), key)
	r.mu.Lock()
	defer r.mu.Unlock()
	close(s.asking)
	s.asking = nil
	s.peers = peers
	pause := time.Since(s.began) / 8
	s.next = time.Now().Add(min(max(pause, shortestPause), longestPause))
}

func (r *Router) isShunned(p api.Peer) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Now().Before(r.shunned[p.URL])
}

func (r *Router) shun(p api.Peer, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(r.shunned, func(_ string, until time.Time) bool { return now.After(until) })
	if _, already := r.shunned[p.URL]; already {
		return
	}
	if r.shunned == nil {
		r.shunned = map[string]time.Time{}
	}
	r.shunned[p.URL] = now.Add(shunFor)
	r.failures.Add(1)
	r.Log.Warn("a peer failed; using others and the source for now", "peer", p.Node, "cause", cause)
}
