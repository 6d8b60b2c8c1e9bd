package az

// Pages of listings, and the old versions in them.

import (
	"context"
	"iter"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"stoke.dev/stoke/internal/origin"
)

// A query asks for the keys that begin with a prefix.
type query struct {
	prefix   string
	oneLevel bool // Folders stand for what is in them.
	versions bool
}

// A page's folders are items whose names end in a slash.
type page struct {
	items   []*container.BlobItem
	next    string
	isAzure bool // The SDK reads any web page as an empty listing.
}

func (s *Source) items(ctx context.Context, q query) iter.Seq2[*container.BlobItem, error] {
	return func(yield func(*container.BlobItem, error) bool) {
		var marker *string
		for {
			var got page
			err := s.session.Do(ctx, func(c *container.Client) (err error) {
				got, err = s.page(ctx, c, q, marker)
				return err
			})
			if err != nil {
				yield(nil, s.explain(ctx, err, q.prefix))
				return
			}
			repeats := marker != nil && got.next == *marker
			if !got.isAzure || repeats {
				yield(nil, &origin.Error{Final: true, Cause: s.where(q.prefix) + ": the answer is not Blob Storage's; check the source's endpoint"})
				return
			}
			origin.Progress(ctx)
			for _, item := range got.items {
				if !yield(item, nil) {
					return
				}
			}
			if got.next == "" {
				return
			}
			marker = &got.next
		}
	}
}

func (s *Source) page(ctx context.Context, c *container.Client, q query, marker *string) (page, error) {
	prefix := s.prefix + q.prefix
	include := container.ListBlobsInclude{Metadata: true, Versions: q.versions}
	if !q.oneLevel {
		out, err := c.NewListBlobsFlatPager(&container.ListBlobsFlatOptions{Prefix: &prefix, Marker: marker, Include: include}).NextPage(ctx)
		return page{value(out.Segment).BlobItems, value(out.NextMarker), out.ContainerName != nil}, err
	}
	in := &container.ListBlobsHierarchyOptions{Prefix: &prefix, Marker: marker, Include: include}
	out, err := c.NewListBlobsHierarchyPager("/", in).NextPage(ctx)
	got := page{value(out.Segment).BlobItems, value(out.NextMarker), out.ContainerName != nil}
	for _, folder := range value(out.Segment).BlobPrefixes {
		got.items = append(got.items, &container.BlobItem{Name: folder.Name})
	}
	return got, err
}

// findVersion gives the ID under which an overwritten blob is kept, or ErrChanged.
func (s *Source) findVersion(ctx context.Context, obj origin.Object) (string, error) {
	seen := 0
	for item, err := range s.items(ctx, query{prefix: obj.Key, versions: true}) {
		if err != nil && !origin.IsPermanent(err) {
			return "", err
		}
		seen++
		if err != nil || value(item.Name) != s.prefix+obj.Key || seen > origin.MaxHistory { // The key itself is listed first.
			break
		}
		if e := entry(item, s.prefix); e.Version == obj.Version && item.VersionID != nil {
			return *item.VersionID, nil
		}
	}
	return "", origin.ErrChanged
}

// History implements origin.Historian. Azure does not say when a blob was deleted, so no change ends one.
func (s *Source) History(ctx context.Context, prefix string) ([]origin.Change, error) {
	var changes []origin.Change
	for item, err := range s.items(ctx, query{prefix: prefix, versions: true}) {
		if err != nil {
			return nil, err
		}
		if len(changes) == origin.MaxHistory {
			return nil, origin.ErrLongHistory
		}
		at, err := time.Parse(time.RFC3339, value(item.VersionID))
		if err != nil { // The account keeps no versions.
			at = value(value(item.Properties).LastModified)
		}
		changes = append(changes, origin.Change{Entry: entry(item, s.prefix), At: at})
	}
	return changes, nil
}
