package hf

// A file's version is ALGORITHM:HEX@COMMIT: its digest, and a commit that has it. Revisions
// and cache files are named after versions, so this form can never change.

import (
	"cmp"
	"strings"

	"stoke.dev/stoke/internal/origin"
)

// versionOf takes a zero digest for a file that is listed without one.
func versionOf(digest origin.Checksum, commit string) string {
	return cmp.Or(digest.Algorithm, origin.Opaque) + ":" + digest.Hex + "@" + commit
}

// Describe implements origin.Hub.
func (s *Source) Describe(version string) (digest origin.Checksum, commit string) {
	return splitVersion(version)
}

func splitVersion(version string) (digest origin.Checksum, commit string) {
	content, commit, _ := strings.Cut(version, "@")
	algorithm, hex, _ := strings.Cut(content, ":")
	if hex == "" {
		return origin.Checksum{}, commit
	}
	return origin.Checksum{Algorithm: algorithm, Hex: hex}, commit
}
