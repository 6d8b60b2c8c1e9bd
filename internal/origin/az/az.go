// Package az is the az:// source, for Azure Blob Storage. A version is a blob's ETag.
package az

import (
	"context"
	"crypto/md5"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"iter"
	"net/http"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"stoke.dev/stoke/internal/origin"
)

// Options are a source's settings. The zero value is Azure's public cloud, with its default credentials.
type Options struct {
	Endpoint        string // The account's own URL.
	CredentialsFile string
	Anonymous       bool
	Patience        time.Duration // How long a server may take to answer. Zero is no limit.
}

// Source serves the blobs under one prefix of one container.
type Source struct {
	account, container string
	prefix             string // Empty, or ends in a slash.
	opts               Options
	http               *http.Client
	session            origin.Session[container.Client]
	old                origin.OldVersions
}

// New returns the source for a container and prefix. It sends no request.
func New(account, containerName, prefix string, opts Options) *Source {
	opts.Endpoint = strings.TrimRight(opts.Endpoint, "/")
	s := &Source{account: account, container: containerName, prefix: origin.Prefix(prefix), opts: opts}
	s.http = origin.NewHTTPClient(opts.Patience)
	s.session.Open = s.open
	s.session.BlamesKeys = blamesKeys
	return s
}

// ID implements origin.Source.
func (s *Source) ID() string { return s.where("") }

func (s *Source) where(key string) string {
	where := "az://" + s.account + "/" + s.container + "/" + s.prefix + key
	if s.opts.Endpoint != "" {
		where += " at " + s.opts.Endpoint
	}
	return where
}

// List implements origin.Source.
func (s *Source) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, query{prefix: origin.Prefix(dir), oneLevel: true})
}

// ListTree implements origin.TreeLister.
func (s *Source) ListTree(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.list(ctx, query{prefix: origin.Prefix(dir)})
}

func (s *Source) list(ctx context.Context, q query) iter.Seq2[origin.Entry, error] {
	prefix := s.prefix + q.prefix
	return func(yield func(origin.Entry, error) bool) {
		exists := prefix == ""
		for item, err := range s.items(ctx, q) {
			if err != nil {
				yield(origin.Entry{}, err)
				return
			}
			exists = true
			isOwnMarker := value(item.Name) == prefix
			if !isOwnMarker && !yield(entry(item, prefix), nil) {
				return
			}
		}
		if !exists {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
	}
}

// entry names a blob by what follows the prefix.
func entry(item *container.BlobItem, prefix string) origin.Entry {
	name, isFolder := strings.CutSuffix(strings.TrimPrefix(value(item.Name), prefix), "/")
	for key, text := range item.Metadata { // So a hierarchical namespace shows its folders.
		isFolder = isFolder || strings.EqualFold(key, "hdi_isfolder") && value(text) == "true"
	}
	if isFolder {
		return origin.Entry{Name: name, Dir: true}
	}
	p := value(item.Properties)
	return origin.Entry{Name: name, Size: value(p.ContentLength), Version: version(p.ETag), ModTime: value(p.LastModified).Unix()}
}

// version is the quoted ETag. A listing leaves the quotes out.
func version(etag *azcore.ETag) string { return `"` + strings.Trim(string(value(etag)), `"`) + `"` }

func value[T any](p *T) (v T) {
	if p != nil {
		v = *p
	}
	return v
}

// blob gives the client of a key's current version, or of the one with this ID.
func (s *Source) blob(c *container.Client, key, id string) (*blob.Client, error) {
	client := c.NewBlobClient(s.prefix + key)
	if id == "" {
		return client, nil
	}
	return client.WithVersionID(id)
}

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	body, err := s.read(ctx, obj, s.old.ID(obj), off, n)
	if !errors.Is(err, origin.ErrChanged) {
		return body, err
	}
	id, err := s.findVersion(ctx, obj)
	if err != nil {
		return nil, err
	}
	s.old.Set(obj, id)
	return s.read(ctx, obj, id, off, n)
}

func (s *Source) read(ctx context.Context, obj origin.Object, id string, off, n int64) (io.ReadCloser, error) {
	sameVersion := &blob.ModifiedAccessConditions{IfMatch: new(azcore.ETag(obj.Version))}
	in := &blob.DownloadStreamOptions{
		Range:            blob.HTTPRange{Offset: off, Count: n},
		AccessConditions: &blob.AccessConditions{ModifiedAccessConditions: sameVersion},
	}
	var reply *http.Response
	var out blob.DownloadStreamResponse
	err := s.session.Do(ctx, func(c *container.Client) error {
		client, err := s.blob(c, obj.Key, id)
		if err == nil {
			out, err = client.DownloadStream(policy.WithCaptureResponse(ctx, &reply), in)
		}
		return err
	})
	if isGone(err) {
		return nil, origin.ErrChanged
	}
	if err != nil {
		return nil, s.explain(ctx, err, obj.Key)
	}
	err = origin.ErrChanged
	if version(out.ETag) == obj.Version {
		err = origin.CheckRange(s.where(obj.Key), reply, obj, off, n)
	}
	if err != nil {
		reply.Body.Close()
		return nil, err
	}
	return origin.Exactly(reply.Body, n), nil
}

// Checksum implements origin.Source. A blob has an MD5 if it was written in one request, or its writer gave one.
func (s *Source) Checksum(ctx context.Context, obj origin.Object) (*origin.Checksum, error) {
	var out blob.GetPropertiesResponse
	err := s.session.Do(ctx, func(c *container.Client) error {
		client, err := s.blob(c, obj.Key, s.old.ID(obj))
		if err == nil {
			out, err = client.GetProperties(ctx, nil)
		}
		return err
	})
	if err != nil && !isGone(err) {
		return nil, s.explain(ctx, err, obj.Key)
	}
	if version(out.ETag) != obj.Version || len(out.ContentMD5) != md5.Size {
		return nil, nil
	}
	return &origin.Checksum{Algorithm: origin.MD5, Hex: hex.EncodeToString(out.ContentMD5)}, nil
}
