package nodeapi

// The routes that take their arguments from the URL's query.

import (
	"context"
	"iter"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/httpjson"
)

func get[Out any](c call[url.Values, Out]) http.HandlerFunc {
	return httpjson.Get(func(r *http.Request) (Out, error) { return c.on(r, r.URL.Query()) })
}

func (s *Server) ready(w http.ResponseWriter, r *http.Request) {
	if err := s.service.Ready(); err != nil {
		httpjson.Reply(w, nil, Translate(err))
		return
	}
	httpjson.OK(w, r)
}

func list[Row any](name string, rows iter.Seq[Row]) httpjson.Field {
	return httpjson.Field{Name: name, Value: httpjson.List(rows)}
}

func (s *Server) status(ctx context.Context, caller tenant.Caller, _ url.Values) (api.Status, error) {
	return s.service.Status(ctx, caller)
}

// models answers with an api.Models.
func (s *Server) models(ctx context.Context, caller tenant.Caller, query url.Values) (httpjson.Stream, error) {
	rows, err := s.service.Models(ctx, caller, query.Get("model"), query.Get("blocks") == "true")
	return httpjson.Object(struct{}{}, list("models", rows)), err
}

// contents answers with an api.Contents.
func (s *Server) contents(ctx context.Context, caller tenant.Caller, _ url.Values) (httpjson.Stream, error) {
	all, err := s.service.Contents(ctx, caller)
	head := struct {
		OtherBytes int64 `json:"other_bytes"`
	}{all.OtherBytes}
	return httpjson.Object(head, list("models", slices.Values(all.Models)), list("start_caches", slices.Values(all.StartCaches))), err
}

// starts answers with an api.Starts.
func (s *Server) starts(ctx context.Context, caller tenant.Caller, query url.Values) (httpjson.Stream, error) {
	rows, err := s.service.Starts(ctx, caller, query.Get("model"))
	if most, _ := strconv.Atoi(query.Get("limit")); most > 0 {
		rows = rows[:min(len(rows), most)]
	}
	return httpjson.Object(struct{}{}, list("starts", slices.Values(rows))), err
}

// files answers with an api.Files.
func (s *Server) files(ctx context.Context, caller tenant.Caller, query url.Values) (httpjson.Stream, error) {
	files, err := s.service.Files(ctx, caller, query.Get("model"))
	head := struct {
		api.Model
		Dir string `json:"dir"`
	}{files.Model, files.Dir}
	return httpjson.Object(head, list("files", files.Rows)), err
}

// fetches answers with an api.Fetches.
func (s *Server) fetches(ctx context.Context, caller tenant.Caller, _ url.Values) (httpjson.Stream, error) {
	rows, err := s.service.Fetches(ctx, caller)
	return httpjson.Object(struct{}{}, list("fetches", rows)), err
}

func (s *Server) residents(ctx context.Context, caller tenant.Caller, _ url.Values) (api.Residents, error) {
	return s.service.Residents(ctx, caller)
}

// usage answers with an api.Usage.
func (s *Server) usage(ctx context.Context, caller tenant.Caller, query url.Values) (httpjson.Stream, error) {
	req := api.UsageRequest{Since: query.Get("since"), Until: query.Get("until"), Daily: query.Get("daily") == "true"}
	usage, err := s.service.Usage(ctx, caller, req)
	head := struct {
		Node  string `json:"node"`
		Since string `json:"since,omitempty"`
		Until string `json:"until,omitempty"`
	}{usage.Node, usage.Since, usage.Until}
	return httpjson.Object(head, list("tenants", usage.Rows)), err
}
