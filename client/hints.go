package client

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"stoke.dev/stoke/api"
)

// Hints is a placement hint service. It is safe for concurrent use.
type Hints struct{ conn }

// HintsOptions are optional.
type HintsOptions struct {
	Token      string       // The cluster's bearer token.
	HTTPClient *http.Client // For TLS settings and timeouts.
}

// NewHints returns the client of the service at a URL. It does not connect yet.
func NewHints(baseURL string, opts HintsOptions) *Hints {
	return &Hints{conn{
		http: cmp.Or(opts.HTTPClient, http.DefaultClient), base: strings.TrimRight(baseURL, "/"), token: opts.Token,
		unreachable: func(err error) error {
			return fmt.Errorf("no hint service answers at %s (%w); check the URL, and that `stoke hints` runs", baseURL, err)
		},
	}}
}

// Locality ranks the live nodes for a model, and gives the best limit of them, or
// all if limit is 0.
func (h *Hints) Locality(ctx context.Context, model string, limit int) (api.Locality, error) {
	return call[api.Locality](ctx, &h.conn, fmt.Sprintf("/v1/locality?model=%s&limit=%d", url.QueryEscape(model), limit), nil)
}

// Place chooses nodes and GPUs for replicas. The answer counts as load for a short time.
func (h *Hints) Place(ctx context.Context, req api.PlaceRequest) (api.Placements, error) {
	return call[api.Placements](ctx, &h.conn, "/v1/place", req)
}

// Prewarm has nodes start to pull a model, and says which. It does not wait.
func (h *Hints) Prewarm(ctx context.Context, req api.PrewarmRequest) (api.Locality, error) {
	return call[api.Locality](ctx, &h.conn, "/v1/prewarm", req)
}

// Report is how a node tells the service what it holds.
func (h *Hints) Report(ctx context.Context, report api.Report) (api.ReportAnswer, error) {
	return call[api.ReportAnswer](ctx, &h.conn, "/v1/report", report)
}

// Peers is how a node finds the others that it can fill from.
func (h *Hints) Peers(ctx context.Context, req api.PeersRequest) ([]api.Peer, error) {
	list, err := call[api.Peers](ctx, &h.conn, "/v1/peers", req)
	return list.Peers, err
}

// FindStartCache is how a node finds the others that have a start cache.
func (h *Hints) FindStartCache(ctx context.Context, req api.StartCacheRequest) (api.FoundStartCache, error) {
	return call[api.FoundStartCache](ctx, &h.conn, "/v1/start-cache/find", req)
}

// Fleet gives a page of the models whose names hold a text, the most widely held first, with the holders of each revision.
func (h *Hints) Fleet(ctx context.Context, text string, offset int) (api.Fleet, error) {
	return call[api.Fleet](ctx, &h.conn, fmt.Sprintf("/v1/fleet?revisions=true&model=%s&offset=%d", url.QueryEscape(text), offset), nil)
}

// Use makes a plain name mean one revision on every node, or follow its source again. It does not wait.
func (h *Hints) Use(ctx context.Context, req api.UseRequest) (api.Chosen, error) {
	return call[api.Chosen](ctx, &h.conn, "/v1/use", req)
}

// Choices gives what Use has chosen.
func (h *Hints) Choices(ctx context.Context) ([]api.Choice, error) {
	list, err := call[api.Choices](ctx, &h.conn, "/v1/choices", nil)
	return list.Choices, err
}

// Tasks gives every live node, and how it has fared with a task of Prewarm or Use.
func (h *Hints) Tasks(ctx context.Context, id string) ([]api.NodeTask, error) {
	list, err := call[api.Tasks](ctx, &h.conn, "/v1/tasks?id="+url.QueryEscape(id), nil)
	return list.Nodes, err
}
