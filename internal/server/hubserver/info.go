package hubserver

import (
	"bytes"
	"context"
	"iter"
	"net/http"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

const (
	maxMetadataFile = 1 << 20 // The size of the largest card or config that is read.

	cardFile   = "README.md"
	configFile = "config.json"
)

// A modelInfo is followed by its "siblings".
type modelInfo struct {
	ID           string `json:"id"`
	ModelID      string `json:"modelId"`
	SHA          string `json:"sha"`
	Private      bool   `json:"private"`
	Gated        bool   `json:"gated"`
	LastModified string `json:"lastModified"`
	labels
}

type sibling struct {
	Name   string      `json:"rfilename"`
	Size   int64       `json:"size"`
	BlobID string      `json:"blobId,omitempty"`
	LFS    *lfsPointer `json:"lfs,omitempty"`
}

func (m repo) serveInfo(w http.ResponseWriter, r *http.Request) error {
	ctx := r.Context()
	siblings, err := m.siblings(ctx, isTrue(r.URL.Query(), "blobs"))
	if err != nil {
		return err
	}
	if err := access.ReserveWork(ctx, 2*(m.metadataBytes(cardFile)+m.metadataBytes(configFile))); err != nil {
		return err
	}
	info := modelInfo{ID: m.id, ModelID: m.id, SHA: m.commit(), LastModified: timestamp(m.modified()), labels: m.labels(ctx)}
	return reply(w, httpjson.Object(info, httpjson.Field{Name: "siblings", Value: httpjson.List(siblings)}))
}

func (m repo) siblings(ctx context.Context, withIDs bool) (_ iter.Seq[sibling], err error) {
	var idOf func(model.File) origin.Checksum
	if withIDs {
		idOf, err = m.identify(ctx, slices.Values(m.Files))
	}
	return func(yield func(sibling) bool) {
		for _, f := range m.Files {
			row := sibling{Name: f.Path, Size: f.Size}
			if withIDs {
				row.BlobID, row.LFS = inGit(f, idOf(f))
			}
			if !yield(row) {
				return
			}
		}
	}, err
}

func (m repo) labels(ctx context.Context) labels {
	var card, config []byte
	var reading sync.WaitGroup
	reading.Go(func() { card = m.readMetadata(ctx, cardFile) })
	reading.Go(func() { config = m.readMetadata(ctx, configFile) })
	reading.Wait()
	m.server.labelling.Lock()
	defer m.server.labelling.Unlock()
	return label(m.Files, card, config)
}

// metadataBytes is 0 for a file that is absent, or too large to be read.
func (m repo) metadataBytes(name string) int64 {
	f, _ := model.Find(m.Files, name)
	if f.Size > maxMetadataFile {
		return 0
	}
	return f.Size
}

// readMetadata gives nil for a file that cannot be had. Every download starts with the
// model's info, and must not fail for want of a card.
func (m repo) readMetadata(ctx context.Context, name string) []byte {
	f, ok := model.Find(m.Files, name)
	if !ok || f.Size > maxMetadataFile {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookUpLimit)
	defer cancel()
	content := bytes.NewBuffer(make([]byte, 0, f.Size+bytes.MinRead))
	err := m.server.store.CopyChecked(ctx, content, m.Path(f), f.Version)
	if err != nil {
		m.server.log.Debug("a model's Hub info is made without one of its files", "file", m.Path(f), "cause", err)
		return nil
	}
	return content.Bytes()
}

func (m repo) serveRefs(w http.ResponseWriter) error {
	type refs []map[string]string
	main := refs{{"name": "main", "ref": "refs/heads/main", "targetCommit": m.commit()}}
	return reply(w, map[string]refs{"branches": main, "tags": {}, "converts": {}, "pullRequests": {}})
}

// A commit stands for all of a repo's history, which a listing does not show.
type commit struct {
	ID      string   `json:"id"`
	Title   string   `json:"title"`
	Message string   `json:"message"`
	Authors []string `json:"authors"`
	Date    string   `json:"date"`
}

func (m repo) lastCommit(modified int64) commit {
	return commit{ID: m.commit(), Title: "Revision " + m.commit(), Authors: []string{}, Date: timestamp(modified)}
}

func (m repo) modified() (latest int64) {
	for _, f := range m.Files {
		latest = max(latest, f.ModTime)
	}
	return latest
}

func timestamp(unix int64) string { return time.Unix(unix, 0).UTC().Format("2006-01-02T15:04:05.000Z") }
