package catalog

// Without access, a gated repo lists with its hashes hidden. Its files then have other
// versions than they do with access, so neither listing finds what the other cached.

import (
	"slices"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// gatedTTL is short, so that a load which follows a grant of access is cached under its hashes.
const gatedTTL = 5 * time.Second

func (l *Listing) gated() bool {
	return l != nil && slices.ContainsFunc(l.Entries, func(e origin.Entry) bool { return e.Gated || (&Listing{e.Inside}).gated() })
}

// lostAccess is an error if next hides hashes that the folder's listing shows. That one then stands.
func (f *folder) lostAccess(next *Listing) error {
	if f.listing == nil || f.listing.gated() || !next.gated() {
		return nil
	}
	const cause = "the repo is gated, and the daemon has no access now; check its HF_TOKEN"
	return &origin.Error{Final: true, Code: origin.GatedRepo, Cause: cause}
}

func (f *folder) doubtIfGated() {
	soon := time.Now().Add(gatedTTL)
	if f.listing.gated() && f.due.After(soon) {
		f.due = soon
	}
}
