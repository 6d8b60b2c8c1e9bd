package s3

// The old versions that a versioned bucket keeps. A listing has no version IDs, so an
// object is known by its ETag, and its ID is looked for only once it has been overwritten.

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"stoke.dev/stoke/internal/origin"
)

// A kept is a version or a delete marker.
type kept struct {
	origin.Change
	id string
}

// versions yields pages of what is kept of the keys that begin with prefix, by key and newest
// first. Its errors are the SDK's, or ErrLongHistory.
func (s *Source) versions(ctx context.Context, prefix string) iter.Seq2[[]kept, error] {
	return func(yield func([]kept, error) bool) {
		in := &s3.ListObjectVersionsInput{Bucket: &s.bucket, Prefix: aws.String(s.prefix + prefix), EncodingType: types.EncodingTypeUrl}
		for seen := 0; seen <= origin.MaxHistory; {
			page, err := send(ctx, s, s.client.ListObjectVersions, in)
			if err != nil {
				yield(nil, err)
				return
			}
			origin.Progress(ctx)
			found := s.keptOn(page)
			if !yield(found, nil) || !aws.ToBool(page.IsTruncated) || page.NextKeyMarker == nil {
				return
			}
			seen += max(len(found), 100) // So that empty pages have an end too.
			in.KeyMarker = aws.String(decodeKey(page.NextKeyMarker, page.EncodingType))
			in.VersionIdMarker = page.NextVersionIdMarker
		}
		yield(nil, origin.ErrLongHistory)
	}
}

func (s *Source) keptOn(page *s3.ListObjectVersionsOutput) (found []kept) {
	named := func(key *string) origin.Entry {
		name, isMarker := strings.CutSuffix(strings.TrimPrefix(decodeKey(key, page.EncodingType), s.prefix), "/")
		return origin.Entry{Name: name, Dir: isMarker}
	}
	for _, v := range page.Versions {
		at := aws.ToTime(v.LastModified)
		e := named(v.Key)
		e.Size = aws.ToInt64(v.Size)
		e.Version = version(v.ETag, v.LastModified)
		e.ModTime = at.Unix()
		found = append(found, kept{origin.Change{Entry: e, At: at}, aws.ToString(v.VersionId)})
	}
	for _, marker := range page.DeleteMarkers {
		deletion := kept{Change: origin.Change{Entry: named(marker.Key), At: aws.ToTime(marker.LastModified), Ended: true}}
		if aws.ToBool(marker.IsLatest) { // Its time may be that of the version before it.
			found = slices.Insert(found, 0, deletion)
		} else {
			found = append(found, deletion)
		}
	}
	return found
}

// decodeKey allows for servers that ignore the request to encode.
func decodeKey(key *string, encoding types.EncodingType) string {
	decoded, err := url.QueryUnescape(aws.ToString(key))
	if err != nil || encoding != types.EncodingTypeUrl {
		return aws.ToString(key)
	}
	return decoded
}

// History implements origin.Historian.
func (s *Source) History(ctx context.Context, prefix string) ([]origin.Change, error) {
	var changes []origin.Change
	for page, err := range s.versions(ctx, prefix) {
		if errors.Is(err, origin.ErrLongHistory) {
			return nil, err
		}
		if err != nil {
			return nil, s.explain(ctx, err, listVersionsAction, s.prefix+prefix)
		}
		for _, v := range page {
			changes = append(changes, v.Change)
		}
	}
	slices.Reverse(changes)
	return changes, nil
}

// findVersion gives the ID under which an overwritten object is kept, or ErrChanged.
func (s *Source) findVersion(ctx context.Context, obj origin.Object) (string, error) {
	for page, err := range s.versions(ctx, obj.Key) {
		if err != nil {
			return "", s.explainNoVersions(ctx, err, obj)
		}
		pastTheKey := false // It is listed before all others that begin with it.
		for _, v := range page {
			if v.Name == obj.Key && v.Version == obj.Version && v.Size == obj.Size && v.id != "" {
				return v.id, nil
			}
			pastTheKey = pastTheKey || v.Name != obj.Key
		}
		if pastTheKey {
			break
		}
	}
	return "", origin.ErrChanged
}

// explainNoVersions is ErrChanged, unless another try may find the version.
func (s *Source) explainNoVersions(ctx context.Context, err error, obj origin.Object) error {
	r := refusalOf(err)
	if r.denied() {
		return errOldDenied
	}
	hasNone := r.status == http.StatusNotImplemented || r.status == http.StatusOK
	if hasNone || errors.Is(err, origin.ErrLongHistory) {
		return origin.ErrChanged
	}
	err = s.explain(ctx, err, listVersionsAction, s.prefix+obj.Key)
	if origin.IsPermanent(err) {
		return origin.ErrChanged
	}
	return err
}

var errOldDenied = fmt.Errorf("%w; to read the old one from a versioned bucket, grant %s and s3:GetObjectVersion",
	origin.ErrChanged, listVersionsAction)
