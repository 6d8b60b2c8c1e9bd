package nodeapi

// The routes that take their arguments from the URL's query.

import (
	"context"
	"net/http"
	"net/url"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/httpjson"
)

func get[Out any](c call[url.Values, Out]) http.HandlerFunc {
	return httpjson.Get(func(r *http.Request) (Out, error) { return c.on(r, r.URL.Query()) })
}

func (s *Server) ready(w http.ResponseWriter, r *http.Request) {
	if err := s.Service.Ready(); err != nil {
		httpjson.Reply(w, nil, Translate(err))
		return
	}
	httpjson.OK(w, r)
}

func (s *Server) status(_ context.Context, caller tenant.Caller, _ url.Values) (api.Status, error) {
	return s.Service.Status(caller), nil
}

func (s *Server) models(ctx context.Context, caller tenant.Caller, query url.Values) (api.Models, error) {
	return s.Service.Models(ctx, caller, query.Get("model"), query.Get("blocks") == "true")
}

func (s *Server) files(ctx context.Context, caller tenant.Caller, query url.Values) (api.Files, error) {
	return s.Service.Files(ctx, caller, query.Get("model"))
}

func (s *Server) fetches(_ context.Context, caller tenant.Caller, _ url.Values) (api.Fetches, error) {
	return s.Service.Fetches(caller), nil
}

func (s *Server) residents(_ context.Context, caller tenant.Caller, _ url.Values) (api.Residents, error) {
	return s.Service.Residents(caller), nil
}

func (s *Server) usage(ctx context.Context, caller tenant.Caller, query url.Values) (api.Usage, error) {
	req := api.UsageRequest{Since: query.Get("since"), Until: query.Get("until"), Daily: query.Get("daily") == "true"}
	return s.Service.Usage(ctx, caller, req)
}
