package origin

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"hash/crc32"
	"hash/crc64"
)

// The algorithms of a Checksum.
const (
	SHA256    = "sha256"
	SHA1      = "sha1"
	MD5       = "md5"
	GitBlob   = "git"
	CRC32     = "crc32"
	CRC32C    = "crc32c"
	CRC64NVME = "crc64nvme"
	Opaque    = "tag" // It names the content, and cannot be computed.
)

// A Checksum is of a whole object.
type Checksum struct {
	Algorithm string
	Hex       string
}

// New returns the hash that an object of this size is to be written to, or nil if there is none.
func (c Checksum) New(size int64) hash.Hash {
	switch c.Algorithm {
	case SHA256:
		return sha256.New()
	case SHA1:
		return sha1.New()
	case MD5:
		return md5.New()
	case GitBlob:
		h := sha1.New()
		fmt.Fprintf(h, "blob %d\x00", size)
		return h
	case CRC32:
		return crc32.NewIEEE()
	case CRC32C:
		return crc32.New(crc32.MakeTable(crc32.Castagnoli))
	case CRC64NVME:
		return crc64.New(crc64.MakeTable(0x9a6c9329ac4bc9b5))
	}
	return nil
}

// Matches reports whether h, from New, has come to the checksum.
func (c Checksum) Matches(h hash.Hash) bool { return hex.EncodeToString(h.Sum(nil)) == c.Hex }
