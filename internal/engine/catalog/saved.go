package catalog

// Listings on disk. A start reads their records, and decodes each when it is first needed.

import (
	"bytes"
	"encoding/json"
	"path"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// maxLazyRecord is the largest record that is quick enough to decode with the lock held.
const maxLazyRecord = 64 << 10

func savedKey(src origin.Source, dir string) string { return src.ID() + "\x00" + dir }

// restore takes the records that are of one root. The catalog is not shared yet.
func (c *Catalog) restore(root Root, records map[string][]byte) {
	prefix := savedKey(root.Source, "")
	for key, record := range records {
		dir, ok := strings.CutPrefix(key, prefix)
		if !ok {
			continue
		}
		f := c.folderLocked(path.Join(root.Name, dir))
		c.setListingLocked(f, nil, record)
		if len(record) > maxLazyRecord {
			f.listingLocked()
		}
	}
}

// decodeListing cannot fail, since a record has passed its checksum.
func decodeListing(src origin.Source, record []byte) *Listing {
	var saved Listing
	_ = json.Unmarshal(record, &saved)
	restoreDigests(src, saved.Entries)
	return listingOf(saved.Entries)
}

func restoreDigests(src origin.Source, entries []origin.Entry) {
	for i, e := range entries {
		if e.Dir {
			restoreDigests(src, e.Inside)
		} else {
			entries[i].Digest, _ = describe(src, e.Version)
		}
	}
}

// Restore completes a manifest that has been decoded from JSON, with what its source can
// tell from the versions: the digests and the commit.
func (m *Manifest) Restore(src origin.Source) {
	for i, f := range m.Files {
		digest, _ := describe(src, f.Version)
		m.Files[i].Digest = model.Digest(digest)
	}
	m.findCommit(src)
}

// describe gives nothing for a source whose versions say nothing.
func describe(src origin.Source, version string) (digest origin.Checksum, commit string) {
	if hub, ok := src.(origin.Hub); ok {
		return hub.Describe(version)
	}
	return origin.Checksum{}, ""
}

// recordWeight counts a record's entries. Each begins so, and a name has its quotes escaped.
func recordWeight(record []byte) int { return bytes.Count(record, []byte(`{"n":`)) }
