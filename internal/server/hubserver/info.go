package hubserver

import (
	"bytes"
	"context"
	"net/http"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
)

// maxMetadataFile is the size of the largest card or config that is read.
const maxMetadataFile = 1 << 20

type modelInfo struct {
	ID           string    `json:"id"`
	ModelID      string    `json:"modelId"`
	SHA          string    `json:"sha"`
	Private      bool      `json:"private"`
	Gated        bool      `json:"gated"`
	LastModified string    `json:"lastModified"`
	Siblings     []sibling `json:"siblings"`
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
	var card, config []byte
	var reading sync.WaitGroup
	reading.Go(func() { card = m.readMetadata(ctx, "README.md") })
	reading.Go(func() { config = m.readMetadata(ctx, "config.json") })
	reading.Wait()
	return reply(w, modelInfo{
		ID: m.id, ModelID: m.id, SHA: m.commit(), LastModified: timestamp(m.modified()),
		Siblings: siblings, labels: label(m.Files, card, config),
	})
}

func (m repo) siblings(ctx context.Context, withIDs bool) ([]sibling, error) {
	list := make([]sibling, len(m.Files))
	for i, f := range m.Files {
		list[i] = sibling{Name: f.Path, Size: f.Size}
	}
	if !withIDs {
		return list, nil
	}
	ids, err := m.identify(ctx, m.Files)
	if err != nil {
		return nil, err
	}
	for i, f := range m.Files {
		list[i].BlobID, list[i].LFS = inGit(f, ids[f.Path])
	}
	return list, nil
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
	var content bytes.Buffer
	err := m.server.Store.CopyChecked(ctx, &content, m.Path(f), f.Version)
	if err != nil {
		m.server.Log.Debug("a model's Hub info is made without one of its files", "file", m.Path(f), "cause", err)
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
