package nodeapi

// POST /v1/pull refuses with a status before it starts, and then streams a line at a time.

import (
	"encoding/json"
	"net/http"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A pullStream is the answer to one pull.
type pullStream struct {
	w     http.ResponseWriter
	begun bool
}

// send writes one line. A failed write means that the caller has gone, which ends the pull.
func (out *pullStream) send(event any) {
	out.begun = true
	out.w.Header().Set("Content-Type", "application/x-ndjson")
	_ = json.NewEncoder(out.w).Encode(event)
	_ = http.NewResponseController(out.w).Flush()
}

func (s *Server) pull(w http.ResponseWriter, r *http.Request) {
	var req api.PullRequest
	if err := httpjson.Decode(w, r, &req, httpjson.MaxRequest, true); err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	out := &pullStream{w: w}
	pulled, err := s.Service.Pull(r.Context(), access.Caller(r.Context()), req, func(event api.PullEvent) { out.send(event) })
	switch {
	case err == nil:
		out.send(struct {
			api.Pulled
			Done bool `json:"done"`
		}{pulled, true})
	case out.begun:
		out.send(api.PullEvent{Model: pulled.Model, Error: err.Error()})
	default:
		httpjson.Reply(w, nil, Translate(err))
	}
}
