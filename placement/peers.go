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
	_, rev := f.revision(req.Model, req.Revision)
	if rev.joined == nil {
		rev.joined = map[*node]membership{}
	}
	if rev.joined[self].active(now) {
		rev.joined[self] = membership{rev.joined[self].since, now}
	} else {
		rev.joined[self] = membership{now, now}
	}

	var holders, fetchers []*node
	usable := func(n *node) bool { return n != self && n.PeerURL != "" && n.live(now) }
	for n, h := range rev.holders {
		if usable(n) && h.cached > 0 && (h.tier >= disk || !rev.joined[n].active(now)) {
			holders = append(holders, n)
		}
	}
	for n, member := range rev.joined {
		if usable(n) && member.active(now) && rev.holders[n].tier < disk {
			fetchers = append(fetchers, n)
		}
	}
	// Each node gets its own few of the equally good holders, which spreads the load.
	turn := func(n *node) uint64 { return maphash.Comparable(shuffle, [2]*node{self, n}) }
	slices.SortFunc(holders, func(a, b *node) int {
		return cmp.Or(cmp.Compare(rev.holders[b].cached, rev.holders[a].cached), cmp.Compare(turn(a), turn(b)))
	})
	slices.SortFunc(fetchers, func(a, b *node) int { return rev.joined[a].since.Compare(rev.joined[b].since) })
	for _, n := range holders[:min(len(holders), maxHolders)] {
		peers = append(peers, api.Peer{Node: n.Node, URL: n.PeerURL, Complete: rev.holders[n].tier >= disk})
	}
	for _, n := range fetchers[:min(len(fetchers), maxFetchers)] {
		peers = append(peers, api.Peer{Node: n.Node, URL: n.PeerURL, Fetching: true})
	}
	return peers
}
