package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"stoke.dev/stoke/internal/origin"
)

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	body, err := s.read(ctx, obj, s.old.ID(obj), off, n)
	if !errors.Is(err, origin.ErrChanged) {
		return body, err
	}
	id, err := s.findVersion(ctx, obj)
	if err == nil {
		body, err = s.read(ctx, obj, id, off, n)
	}
	if err != nil {
		id = "" // The same bytes may be written again, and be the current version.
	}
	s.old.Set(obj, id)
	return body, err
}

// read reads the version with this ID, or else the current one. The SDK checks neither the version nor
// the range of a reply, and servers exist that ignore If-Match or Range, or refuse every If-Match.
func (s *Source) read(ctx context.Context, obj origin.Object, id string, off, n int64) (io.ReadCloser, error) {
	key := s.prefix + obj.Key
	in := &s3.GetObjectInput{Bucket: &s.bucket, Key: &key, Range: aws.String(fmt.Sprintf("bytes=%d-%d", off, off+n-1))}
	if id != "" {
		in.VersionId = &id
	} else if strings.HasPrefix(obj.Version, `"`) && !s.noIfMatch.Load() {
		in.IfMatch = &obj.Version
	}
	out, err := send(ctx, s, s.client.GetObject, in)
	refused := refusalOf(err).status == http.StatusPreconditionFailed
	if refused {
		if !s.stillListed(ctx, obj) {
			return nil, origin.ErrChanged
		}
		in.IfMatch = nil
		out, err = send(ctx, s, s.client.GetObject, in)
	}
	if id != "" && refusalOf(err).denied() {
		return nil, errOldDenied
	}
	if err != nil {
		return nil, s.explain(ctx, err, getAction, key)
	}
	err = s.checkVersion(ctx, out, obj)
	if err == nil {
		err = s.checkRange(out, obj, off, n)
	}
	if err != nil {
		out.Body.Close()
		return nil, err
	}
	if refused {
		s.noIfMatch.Store(true)
	}
	return origin.Exactly(out.Body, n), nil
}

// stillListed reports whether a listing would give this version again. If so, then to
// call the object changed would only lead a reader back here.
func (s *Source) stillListed(ctx context.Context, obj origin.Object) bool {
	key := s.prefix + obj.Key
	in := &s3.ListObjectsV2Input{Bucket: &s.bucket, Prefix: &key, Delimiter: aws.String("/"), EncodingType: types.EncodingTypeUrl}
	page, err := send(ctx, s, s.client.ListObjectsV2, in)
	if err != nil {
		return false
	}
	for _, e := range entries(page, s.prefix) {
		if e.Name == obj.Key && !e.Dir {
			return e.Version == obj.Version && e.Size == obj.Size
		}
	}
	return false
}

func (s *Source) checkVersion(ctx context.Context, out *s3.GetObjectOutput, obj origin.Object) error {
	if obj.Version == version(out.ETag, out.LastModified) || obj.Version == timeVersion(out.LastModified) {
		return nil
	}
	if !s.stillListed(ctx, obj) {
		return origin.ErrChanged
	}
	const advice = "%s: it is listed with the ETag %s and sent with %.80q, so its version cannot be proved; " +
		"check that no proxy changes ETags, or keeps old listings or objects"
	return final(advice, s.where(s.prefix+obj.Key), obj.Version, strings.Trim(aws.ToString(out.ETag), `"`))
}

// checkRange proves that the body begins at off, in an object of this size.
func (s *Source) checkRange(out *s3.GetObjectOutput, obj origin.Object, off, n int64) error {
	where := s.where(s.prefix + obj.Key)
	if out.ContentRange == nil {
		return checkWhole(out, where, obj, n)
	}
	var first, last, size int64
	_, err := fmt.Sscanf(*out.ContentRange, "bytes %d-%d/%d", &first, &last, &size)
	cut := out.ContentLength != nil && *out.ContentLength != last-first+1
	switch {
	case err != nil || first != off || cut:
		return passing("%s: asked for %d bytes at %d and got %q; check the server and any proxy before it", where, n, off, *out.ContentRange)
	case size != obj.Size:
		return origin.ErrChanged
	}
	return nil
}

// checkWhole is checkRange for a reply that names no range.
func checkWhole(out *s3.GetObjectOutput, where string, obj origin.Object, n int64) error {
	reply, _ := awsmiddleware.GetRawResponse(out.ResultMetadata).(*smithyhttp.Response)
	size := obj.Size
	if out.ContentLength != nil {
		size = *out.ContentLength
	} else if reply.StatusCode == http.StatusPartialContent {
		size = n
	}
	switch {
	case size == obj.Size && n == obj.Size:
		return nil
	case size == obj.Size:
		return origin.NoRanges(where, obj)
	case size == n:
		return final("%s: the reply does not say which bytes it holds; check that no proxy strips Content-Range", where)
	}
	return origin.ErrChanged
}
