package hf

import (
	"testing"

	"stoke.dev/stoke/internal/origin"
)

func TestVersionsKeepTheirReleasedForm(t *testing.T) {
	for version, digest := range map[string]origin.Checksum{
		"sha256:ab@c0": {Algorithm: origin.SHA256, Hex: "ab"},
		"git:ab@c0":    {Algorithm: origin.GitBlob, Hex: "ab"},
		"tag:@c0":      {},
	} {
		got, commit := new(Source).Describe(version)
		if made := versionOf(digest, "c0"); made != version || got != digest || commit != "c0" {
			t.Errorf("%s is made as %s, and described as %v at %s", version, made, got, commit)
		}
	}
}
