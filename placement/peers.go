package placement

import (
	"cmp"
	"hash/maphash"
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

const (
	// A node that is fetching asks for peers at least every second.
	membershipTime = 3 * time.Second

	maxHolders  = 8
	maxFetchers = 256
)

type membership struct{ since, asked time.Time }

func (m membership) active(now time.Time) bool { return now.Sub(m.asked) < membershipTime }

var shuffle = maphash.MakeSeed()

// Peers changes the fleet by noting that a node is fetching a revision, and gives
// the others that it can fill from. Nodes that start together so find each other
// before any of them has reported.
func (f *Fleet) Peers(req api.PeersRequest, now time.Time) []api.Peer {
	peers := []api.Peer{}
	if !f.Live(req.Node, now) {
		return peers
	}
	self := f.nodes[req.Node]
	f.stateBytes += f.peersGrowth(req)
	rev := f.revision(req.Model, req.Revision)
	own := membership{since: now, asked: now}
	if before := rev.joined.all()[self]; before.active(now) {
		own.since = before.since
	}
	rev.joined.set(self, own)
	held, joined := rev.holders.all(), rev.joined.all()

	var holders, fetchers []*node
	usable := func(n *node) bool { return n != self && n.PeerURL != "" && n.live(now) }
	for n, h := range held {
		stillFetching := h.tier < disk && joined[n].active(now)
		if usable(n) && h.cached > 0 && !stillFetching {
			holders = append(holders, n)
		}
	}
	for n, member := range joined {
		if usable(n) && member.active(now) && held[n].tier < disk {
			fetchers = append(fetchers, n)
		}
	}
	// Each node gets its own few of the equally good holders, which spreads the load.
	turn := func(n *node) uint64 { return maphash.Comparable(shuffle, [2]*node{self, n}) }
	slices.SortFunc(holders, func(a, b *node) int {
		return cmp.Or(cmp.Compare(held[b].cached, held[a].cached), cmp.Compare(turn(a), turn(b)))
	})
	slices.SortFunc(fetchers, func(a, b *node) int { return joined[a].since.Compare(joined[b].since) })
	for _, n := range holders[:min(len(holders), maxHolders)] {
		peers = append(peers, api.Peer{Node: n.Node, URL: n.PeerURL, Complete: held[n].tier >= disk})
	}
	for _, n := range fetchers[:min(len(fetchers), maxFetchers)] {
		peers = append(peers, api.Peer{Node: n.Node, URL: n.PeerURL, Fetching: true})
	}
	return peers
}
