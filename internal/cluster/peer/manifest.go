package peer

// A node that has never seen a revision gets its list of files from one that holds it.

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/util/httpjson"
)

// ManifestRoute is where ServeManifest is mounted.
const ManifestRoute = "/v1/manifest"

const (
	maxManifestBytes = 64 << 20
	manifestLimit    = 10 * time.Second
)

// ServeManifest streams the files, since a tree may have a hundred thousand.
func (s *Server) ServeManifest(w http.ResponseWriter, r *http.Request) {
	m := s.Store.ManifestForPeer(r.URL.Query().Get("model"), r.URL.Query().Get("revision"))
	if m == nil {
		httpjson.Reply(w, nil, httpjson.Errorf(http.StatusNotFound, "this node does not know that revision; ask another"))
		return
	}
	head := struct {
		Name     string `json:"name"`
		Revision string `json:"revision"`
		Dir      string `json:"dir"`
	}{m.Name, m.Revision, m.Dir}
	httpjson.Reply(w, httpjson.Object(head, httpjson.Field{Name: "files", Value: httpjson.List(slices.Values(m.Files))}), nil)
}

// Manifest gives a revision's from the first of its holders that answers, or nil. The caller has to check it.
func (r *Router) Manifest(ctx context.Context, model, revision string) *catalog.Manifest {
	holders := slices.DeleteFunc(r.Find(ctx, api.PeersRequest{Node: r.Self, Model: model, Revision: revision}), r.isShunned)
	for _, p := range holders[:min(len(holders), maxProbes)] {
		if m := r.manifestOf(ctx, p, url.Values{"model": {model}, "revision": {revision}}); m != nil {
			return m
		}
	}
	return nil
}

func (r *Router) manifestOf(ctx context.Context, p api.Peer, query url.Values) (m *catalog.Manifest) {
	ctx, cancel := context.WithTimeout(ctx, manifestLimit)
	defer cancel()
	get, err := http.NewRequestWithContext(ctx, http.MethodGet, p.URL+ManifestRoute+"?"+query.Encode(), nil)
	if err != nil {
		return nil
	}
	get.Header.Set("Authorization", "Bearer "+r.Token)
	resp, err := r.Client.Do(get)
	if err != nil {
		return nil
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(resp.Body, maxManifestBytes)).Decode(&m) != nil {
		return nil
	}
	return m
}
