// Package s3 is the s3:// source, for AWS and for compatible servers.
package s3

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"stoke.dev/stoke/internal/origin"
)

// maxSkip is how far into an object a read can start when the server ignores
// Range and sends it from the first byte.
const maxSkip = 64 << 20

// List implements origin.Source.
func (s *Source) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, dir, aws.String("/"))
}

// ListTree implements origin.TreeLister.
func (s *Source) ListTree(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, dir, nil)
}

// list gives the keys under dir, cut at the delimiter if there is one.
func (s *Source) list(ctx context.Context, dir string, delimiter *string) iter.Seq2[origin.Entry, error] {
	prefix := s.prefix
	if dir != "" {
		prefix += dir + "/"
	}
	return func(yield func(origin.Entry, error) bool) {
		in := &s3.ListObjectsV2Input{Bucket: &s.bucket, Prefix: &prefix, Delimiter: delimiter, EncodingType: types.EncodingTypeUrl}
		exists := prefix == ""
		for {
			page, err := s.client.ListObjectsV2(ctx, in)
			if err != nil {
				yield(origin.Entry{}, s.explain(ctx, err, listAction, prefix))
				return
			}
			if page.Name == nil && page.IsTruncated == nil && page.KeyCount == nil && page.Contents == nil && page.CommonPrefixes == nil {
				// The SDK reads any web page as an empty listing.
				yield(origin.Entry{}, &origin.Error{Cause: s.where(prefix) + ": the answer is not S3's; check that --s3-endpoint names the S3 API"})
				return
			}
			exists = exists || len(page.Contents)+len(page.CommonPrefixes) > 0
			for _, e := range entries(page, prefix) {
				if !yield(e, nil) {
					return
				}
			}
			if !aws.ToBool(page.IsTruncated) {
				break
			}
			if next := aws.ToString(page.NextContinuationToken); next == "" || next == aws.ToString(in.ContinuationToken) {
				yield(origin.Entry{}, &origin.Error{Final: true, Cause: s.where(prefix) +
					": the server cut the listing short and gave no way to continue; it must support ListObjectsV2"})
				return
			}
			in.ContinuationToken = page.NextContinuationToken
		}
		if !exists {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
	}
}

// entries gives the children of prefix on one page, without its folder marker.
func entries(page *s3.ListObjectsV2Output, prefix string) []origin.Entry {
	child := func(key *string) (string, bool) {
		k := aws.ToString(key)
		if page.EncodingType == types.EncodingTypeUrl { // Some servers ignore the request to encode.
			if decoded, err := url.QueryUnescape(k); err == nil {
				k = decoded
			}
		}
		name, ok := strings.CutPrefix(k, prefix)
		return name, ok && name != ""
	}
	list := make([]origin.Entry, 0, len(page.CommonPrefixes)+len(page.Contents))
	for _, p := range page.CommonPrefixes {
		if name, ok := child(p.Prefix); ok {
			list = append(list, origin.Entry{Name: strings.TrimSuffix(name, "/"), Dir: true})
		}
	}
	for _, o := range page.Contents {
		name, ok := child(o.Key)
		if folder, isMarker := strings.CutSuffix(name, "/"); ok && isMarker {
			list = append(list, origin.Entry{Name: folder, Dir: true})
		} else if ok {
			list = append(list, origin.Entry{
				Name: name, Size: aws.ToInt64(o.Size), Version: version(o.ETag, o.LastModified), ModTime: aws.ToTime(o.LastModified).Unix(),
			})
		}
	}
	return list
}

// version is the quoted ETag. For a server that has none it is the time.
func version(etag *string, modified *time.Time) string {
	if tag := strings.Trim(strings.TrimPrefix(aws.ToString(etag), "W/"), `"`); tag != "" {
		return `"` + tag + `"`
	}
	return timeVersion(modified)
}

func timeVersion(modified *time.Time) string { return fmt.Sprint("t", aws.ToTime(modified).Unix()) }

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	key := s.prefix + obj.Key
	in := &s3.GetObjectInput{Bucket: &s.bucket, Key: &key, Range: aws.String(fmt.Sprintf("bytes=%d-%d", off, off+n-1))}
	if strings.HasPrefix(obj.Version, `"`) {
		in.IfMatch = &obj.Version
	}
	out, err := s.client.GetObject(ctx, in)
	if err != nil {
		return nil, s.explain(ctx, err, getAction, key)
	}
	if err := s.align(out, obj, off, n); err != nil {
		out.Body.Close()
		return nil, err
	}
	return origin.Exactly(out.Body, n), nil
}

// align proves that the reply is of obj and leaves its body at off. The SDK
// checks neither, and servers exist that ignore If-Match or Range.
func (s *Source) align(out *s3.GetObjectOutput, obj origin.Object, off, n int64) error {
	if obj.Version != version(out.ETag, out.LastModified) && obj.Version != timeVersion(out.LastModified) {
		return origin.ErrChanged
	}
	where := s.where(s.prefix + obj.Key)
	first, size := int64(0), aws.ToInt64(out.ContentLength)
	if out.ContentRange != nil {
		var last int64
		_, err := fmt.Sscanf(*out.ContentRange, "bytes %d-%d/%d", &first, &last, &size)
		if err != nil || first != off || out.ContentLength != nil && *out.ContentLength != last-first+1 {
			return &origin.Error{Cause: fmt.Sprintf("%s: asked for %d bytes at %d and got %q; check the server and any proxy before it", where, n, off, *out.ContentRange)}
		}
	} else if out.ContentLength == nil || size != obj.Size && size == n {
		return &origin.Error{Cause: where + ": the reply does not say which bytes it holds; check that no proxy strips Content-Range"}
	}
	if size != obj.Size {
		return origin.ErrChanged
	}
	if off-first > maxSkip {
		return &origin.Error{Cause: where + ": the server ignores Range; Stoke needs ranged GETs, so check any proxy before it"}
	}
	_, err := io.CopyN(io.Discard, origin.Exactly(out.Body, obj.Size), off-first)
	return err
}
