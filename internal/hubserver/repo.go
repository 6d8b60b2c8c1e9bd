package hubserver

import (
	"cmp"
	"fmt"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/store"
)

// A repo is one revision of a model, in the Hub's terms.
type repo struct{ store.Snapshot }

func (m repo) commit() string { return cmp.Or(m.Commit(), m.Revision) }

// etag becomes a file's name in the client's cache, so it is plain hex that no other content has.
func (m repo) etag(f model.File) string {
	content, _ := origin.SplitVersion(f.Version)
	return cmp.Or(content.Hex, m.ID(f))
}

func (m repo) info(id string) map[string]any {
	siblings, modified := make([]map[string]any, len(m.Files)), int64(0)
	for i, f := range m.Files {
		siblings[i], modified = map[string]any{"rfilename": f.Path, "size": f.Size}, max(modified, f.ModTime)
	}
	return map[string]any{
		"id": id, "modelId": id, "sha": m.commit(), "private": false, "gated": false, "siblings": siblings, "tags": []string{},
		"lastModified": time.Unix(modified, 0).UTC().Format("2006-01-02T15:04:05.000Z"),
	}
}

// serveTree answers in one page.
func (m repo) serveTree(w http.ResponseWriter, r *http.Request, dir string) error {
	recursive, _ := strconv.ParseBool(r.URL.Query().Get("recursive"))
	entries, listed := []map[string]any{}, map[string]bool{}
	for _, f := range m.Files {
		if dir != "" && !strings.HasPrefix(f.Path, dir+"/") {
			continue
		}
		for folder := model.Parent(f.Path); folder != dir && !listed[folder]; folder = model.Parent(folder) {
			if listed[folder] = true; recursive || model.Parent(folder) == dir {
				entries = append(entries, map[string]any{"type": "directory", "path": folder, "oid": m.commit(), "size": 0})
			}
		}
		if recursive || model.Parent(f.Path) == dir {
			entry := map[string]any{"type": "file", "path": f.Path, "size": f.Size, "oid": m.etag(f)}
			if content, _ := origin.SplitVersion(f.Version); content.Algorithm == origin.SHA256 {
				pointer := fmt.Sprintf("version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n", content.Hex, f.Size)
				hash := origin.Checksum{Algorithm: origin.GitBlob}.New(int64(len(pointer)))
				fmt.Fprint(hash, pointer)
				entry["oid"], entry["lfs"] = fmt.Sprintf("%x", hash.Sum(nil)), map[string]any{"oid": content.Hex, "size": f.Size, "pointerSize": len(pointer)}
			}
			entries = append(entries, entry)
		}
	}
	if len(entries) == 0 {
		return missing(entryNotFound, "%s has no folder %.200s", m.Name, path.Clean(dir))
	}
	httpjson.Reply(w, entries, nil)
	return nil
}
