package origin

import (
	"io"
	"testing"
)

// Each algorithm's published check value. That of git is from `git hash-object`.
func TestChecksums(t *testing.T) {
	for _, c := range []Checksum{
		{CRC32, "cbf43926"}, {CRC32C, "e3069283"}, {CRC64NVME, "ae8b14860a799888"}, {SHA1, "f7c3bc1d808e04732adf679965ccc34ca7ae3441"},
		{SHA256, "15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225"}, {GitBlob, "e2e107ac61ac259b87c544f6e7a4eb03422c6c21"},
	} {
		hash := c.New(9)
		_, _ = io.WriteString(hash, "123456789")
		if !c.Matches(hash) {
			t.Errorf("%s gave %x", c.Algorithm, hash.Sum(nil))
		}
	}
}
