// Package s3 is the s3:// source, for AWS and for compatible servers.
package s3

import (
	"context"
	"fmt"
	"io/fs"
	"iter"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"stoke.dev/stoke/internal/origin"
)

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
			page, err := send(ctx, s, s.client.ListObjectsV2, in)
			if err != nil {
				yield(origin.Entry{}, s.explain(ctx, err, listAction, prefix))
				return
			}
			if isBlank(page) {
				yield(origin.Entry{}, passing("%s: the answer is not S3's; check that %s names the S3 API", s.where(prefix), s.settings.endpoint))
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
		name, ok := strings.CutPrefix(decodeKey(key, page.EncodingType), prefix)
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

// isBlank reports whether a page has none of a listing's fields. The SDK reads any web page as an empty listing.
func isBlank(page *s3.ListObjectsV2Output) bool {
	hasHead := page.Name != nil || page.IsTruncated != nil || page.KeyCount != nil
	hasEntries := page.Contents != nil || page.CommonPrefixes != nil
	return !hasHead && !hasEntries
}

// version is the quoted ETag. For a server that has none it is the time.
func version(etag *string, modified *time.Time) string {
	if tag := strings.Trim(strings.TrimPrefix(aws.ToString(etag), "W/"), `"`); tag != "" {
		return `"` + tag + `"`
	}
	return timeVersion(modified)
}

func timeVersion(modified *time.Time) string { return fmt.Sprint("t", aws.ToTime(modified).Unix()) }
