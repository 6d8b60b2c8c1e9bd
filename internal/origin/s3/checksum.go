package s3

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"stoke.dev/stoke/internal/origin"
)

// Checksum implements origin.Source. A checksum of parts is none, since it depends on
// where they were cut; nor is an ETag, which is often no MD5.
func (s *Source) Checksum(ctx context.Context, obj origin.Object) (*origin.Checksum, error) {
	key := s.prefix + obj.Key
	in := &s3.HeadObjectInput{Bucket: &s.bucket, Key: &key, ChecksumMode: types.ChecksumModeEnabled}
	if id := s.old.ID(obj); id != "" {
		in.VersionId = &id
	}
	out, err := send(ctx, s, s.client.HeadObject, in)
	switch refusalOf(err).status {
	case http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented: // There will never be one.
		return nil, nil
	}
	if err != nil {
		return nil, s.explain(ctx, err, getAction, key)
	}
	if obj.Version != version(out.ETag, out.LastModified) || out.ChecksumType == types.ChecksumTypeComposite {
		return nil, nil
	}
	for _, offer := range []struct {
		algorithm string
		value     *string
	}{
		{origin.SHA256, out.ChecksumSHA256}, {origin.SHA1, out.ChecksumSHA1},
		{origin.CRC64NVME, out.ChecksumCRC64NVME}, {origin.CRC32C, out.ChecksumCRC32C}, {origin.CRC32, out.ChecksumCRC32},
	} {
		sum, err := base64.StdEncoding.DecodeString(aws.ToString(offer.value)) // That of parts ends in -N, and fails.
		if c := (origin.Checksum{Algorithm: offer.algorithm, Hex: hex.EncodeToString(sum)}); err == nil && len(sum) == c.New(0).Size() {
			return &c, nil
		}
	}
	return nil, nil
}
