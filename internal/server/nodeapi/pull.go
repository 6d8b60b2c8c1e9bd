package nodeapi

// POST /v1/pull refuses with a status before it starts, and then streams a line at a time.

import (
	"encoding/json"
	"net/http"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A pullStream is the answer to one pull.
type pullStream struct {
	w     http.ResponseWriter
	begun bool
}

// send writes one line. A failed write means that the caller has gone, which ends the pull.
func (out *pullStream) send(event api.PullEvent) {
	out.begin()
	_ = json.NewEncoder(out.w).Encode(event)
	_ = http.NewResponseController(out.w).Flush()
}

func (out *pullStream) begin() {
	out.begun = true
	out.w.Header().Set("Content-Type", "application/x-ndjson")
}

// finish writes the last line, which is an api.Pulled with "done".
func (out *pullStream) finish(pulled service.Pulled) {
	out.begin()
	head := struct {
		api.Model
		Done bool `json:"done"`
	}{pulled.Model, true}
	lists := []httpjson.Field{list("left_out", pulled.LeftOut)}
	if pulled.Files != nil {
		lists = append(lists, list("files", pulled.Files))
	}
	httpjson.LimitWrite(out.w)
	_ = httpjson.Object(head, lists...).Encode(out.w)
}

func (s *Server) servePull(w http.ResponseWriter, r *http.Request) {
	req, err := readSmall[api.PullRequest](w, r)
	if err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	out := &pullStream{w: w}
	pulled, err := s.service.Pull(r.Context(), access.Caller(r.Context()), req, out.send)
	switch {
	case err == nil:
		out.finish(pulled)
	case out.begun:
		out.send(api.PullEvent{Model: pulled.Model, Error: err.Error()})
	default:
		httpjson.Reply(w, nil, Translate(err))
	}
}
