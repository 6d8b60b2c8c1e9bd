// Package gs is the gs:// source, for Google Cloud Storage. A version is an object's generation.
package gs

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"iter"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	storage "google.golang.org/api/storage/v1"

	"stoke.dev/stoke/internal/origin"
)

// Options are a source's settings. The zero value is Google's endpoint, with its default credentials.
type Options struct {
	Endpoint        string
	CredentialsFile string
	Anonymous       bool
	Patience        time.Duration // How long a server may take to answer. Zero is no limit.
}

// Source serves the objects under one prefix of one bucket.
type Source struct {
	bucket, prefix string // The prefix is empty or ends in a slash.
	opts           Options
	http           *http.Client
	session        origin.Session[storage.Service]
}

// New returns the source for a bucket and prefix. It sends no request.
func New(bucket, prefix string, opts Options) *Source {
	opts.Endpoint = strings.TrimSuffix(strings.TrimRight(opts.Endpoint, "/"), apiPath)
	s := &Source{bucket: bucket, prefix: origin.Prefix(prefix), opts: opts, http: origin.NewHTTPClient(opts.Patience)}
	s.session.Open = s.open
	s.session.BlamesKeys = blamesKeys
	return s
}

// ID implements origin.Source.
func (s *Source) ID() string { return s.where("") }

func (s *Source) where(key string) string {
	where := "gs://" + s.bucket + "/" + s.prefix + key
	if s.opts.Endpoint != "" {
		where += " at " + s.opts.Endpoint
	}
	return where
}

// List implements origin.Source.
func (s *Source) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, origin.Prefix(dir), "/")
}

// ListTree implements origin.TreeLister.
func (s *Source) ListTree(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, origin.Prefix(dir), "")
}

func (s *Source) list(ctx context.Context, prefix, delimiter string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		exists := s.prefix+prefix == ""
		for page, err := range s.pages(ctx, prefix, delimiter, false) {
			if err != nil {
				yield(origin.Entry{}, err)
				return
			}
			objects := page.Items
			for _, name := range page.Prefixes {
				objects = append(objects, &storage.Object{Name: name})
			}
			for _, o := range objects {
				exists = true
				isOwnMarker := o.Name == s.prefix+prefix
				if !isOwnMarker && !yield(entry(o, s.prefix+prefix), nil) {
					return
				}
			}
		}
		if !exists {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
	}
}

// entry names an object by what follows the prefix.
func entry(o *storage.Object, prefix string) origin.Entry {
	name, isFolder := strings.CutSuffix(strings.TrimPrefix(o.Name, prefix), "/")
	if isFolder {
		return origin.Entry{Name: name, Dir: true}
	}
	return origin.Entry{Name: name, Size: int64(o.Size), Version: strconv.FormatInt(o.Generation, 10), ModTime: timeOf(o.TimeCreated).Unix()}
}

func timeOf(text string) time.Time {
	t, _ := time.Parse(time.RFC3339, text) // A server that gives no time gets the zero one.
	return t
}

const listedFields = "kind,nextPageToken,prefixes,items(name,size,generation,timeCreated,timeDeleted)"

func (s *Source) pages(ctx context.Context, prefix, delimiter string, versions bool) iter.Seq2[*storage.Objects, error] {
	return func(yield func(*storage.Objects, error) bool) {
		for token := ""; ; {
			var page *storage.Objects
			err := s.session.Do(ctx, func(api *storage.Service) (err error) {
				call := api.Objects.List(s.bucket).Prefix(s.prefix + prefix).Delimiter(delimiter).Versions(versions)
				page, err = call.PageToken(token).Fields(listedFields).Context(ctx).Do()
				return err
			})
			if err != nil {
				yield(nil, s.explain(ctx, err, prefix))
				return
			}
			repeats := token != "" && page.NextPageToken == token
			if page.Kind != "storage#objects" || repeats {
				yield(nil, &origin.Error{Final: true, Cause: s.where(prefix) + ": the answer is not Cloud Storage's; check the source's endpoint"})
				return
			}
			origin.Progress(ctx)
			token = page.NextPageToken
			if !yield(page, nil) || token == "" {
				return
			}
		}
	}
}

// History implements origin.Historian.
func (s *Source) History(ctx context.Context, prefix string) ([]origin.Change, error) {
	var objects []*storage.Object
	for page, err := range s.pages(ctx, prefix, "", true) {
		if err != nil {
			return nil, err
		}
		objects = append(objects, page.Items...)
		if len(objects) > origin.MaxHistory {
			return nil, origin.ErrLongHistory
		}
	}
	slices.SortFunc(objects, func(a, b *storage.Object) int { return cmp.Compare(a.Generation, b.Generation) })
	var changes []origin.Change
	for _, o := range objects {
		e := entry(o, s.prefix)
		changes = append(changes, origin.Change{Entry: e, At: timeOf(o.TimeCreated)})
		if o.TimeDeleted != "" {
			changes = append(changes, origin.Change{Entry: e, At: timeOf(o.TimeDeleted), Ended: true})
		}
	}
	return changes, nil
}

// get makes a request about exactly one generation, which need not be the live one.
func (s *Source) get(ctx context.Context, obj origin.Object, send func(*storage.ObjectsGetCall) error) error {
	generation, err := strconv.ParseInt(obj.Version, 10, 64)
	if err != nil {
		return origin.ErrChanged // It is another store's version.
	}
	err = s.session.Do(ctx, func(api *storage.Service) error {
		return send(api.Objects.Get(s.bucket, s.prefix+obj.Key).Generation(generation).Context(ctx))
	})
	switch status := statusOf(err); {
	case err == nil:
		return nil
	case status == http.StatusNotFound || status == http.StatusRequestedRangeNotSatisfiable:
		return origin.ErrChanged
	}
	return s.explain(ctx, err, obj.Key)
}

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	var reply *http.Response
	err := s.get(ctx, obj, func(call *storage.ObjectsGetCall) (err error) {
		call.Header().Set("Range", fmt.Sprintf("bytes=%d-%d", off, off+n-1))
		reply, err = call.Download()
		return err
	})
	if err != nil {
		return nil, err
	}
	err = s.checkReply(reply, obj, off, n)
	if err != nil {
		reply.Body.Close()
		return nil, err
	}
	return origin.Exactly(reply.Body, n), nil
}

func (s *Source) checkReply(reply *http.Response, obj origin.Object, off, n int64) error {
	where := s.where(obj.Key)
	generation := reply.Header.Get("X-Goog-Generation")
	encoding := cmp.Or(reply.Header.Get("Content-Encoding"), "identity")
	stored := cmp.Or(reply.Header.Get("X-Goog-Stored-Content-Encoding"), "identity")
	switch {
	case generation == "":
		return &origin.Error{Final: true, Cause: where + ": the reply names no generation; check that no proxy strips X-Goog-Generation"}
	case generation != obj.Version:
		return origin.ErrChanged
	case encoding != stored:
		return &origin.Error{Final: true, Cause: where + ": the reply is not encoded as the object is; check that no proxy compresses it"}
	}
	return origin.CheckRange(where, reply, obj, off, n)
}

// Checksum implements origin.Source. Every object has a CRC32C, also one that was composed of parts.
func (s *Source) Checksum(ctx context.Context, obj origin.Object) (*origin.Checksum, error) {
	var found *storage.Object
	err := s.get(ctx, obj, func(call *storage.ObjectsGetCall) (err error) {
		found, err = call.Fields("generation,crc32c").Do()
		return err
	})
	if errors.Is(err, origin.ErrChanged) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	sum, _ := base64.StdEncoding.DecodeString(found.Crc32c) // The length tells.
	if len(sum) != crc32.Size || strconv.FormatInt(found.Generation, 10) != obj.Version {
		return nil, nil
	}
	return &origin.Checksum{Algorithm: origin.CRC32C, Hex: hex.EncodeToString(sum)}, nil
}
