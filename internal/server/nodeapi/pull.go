package nodeapi

// POST /v1/pull refuses with a status before it starts, and then streams a line at a time.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/httpjson"
)

const progressEvery = 100 * time.Millisecond

var deviceOf = map[api.Tier]string{api.TierMemory: gpuload.Host, api.TierGPU: "cuda:0"}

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
	out := &pullStream{w: w}
	pulled, err := s.runPull(out, r)
	switch {
	case err == nil:
		out.send(struct {
			api.Pulled
			Done bool `json:"done"`
		}{pulled, true})
	case out.begun:
		out.send(api.PullEvent{Model: pulled.Model, Error: err.Error()})
	default:
		httpjson.Reply(w, nil, err)
	}
}

func (s *Server) runPull(out *pullStream, r *http.Request) (api.Pulled, error) {
	var req api.PullRequest
	if err := httpjson.Decode(out.w, r, &req, httpjson.MaxRequest, true); err != nil {
		return api.Pulled{}, err
	}
	choice, err := s.checkPull(req)
	if err != nil {
		return api.Pulled{}, err
	}
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
	if err != nil {
		return api.Pulled{}, err
	}
	plan, err := s.planPatiently(r.Context(), out, name, choice, req.Pin)
	if err != nil {
		return api.Pulled{}, translate(err)
	}
	pulled := api.Pulled{Model: s.wire(plan.Model), LeftOut: []api.LeftOut{}}
	for _, f := range plan.Omitted {
		pulled.LeftOut = append(pulled.LeftOut, api.LeftOut{Path: f.Path, Bytes: f.Size, Reason: string(f.Reason)})
	}
	defer func() {
		if plan.Stale && err == nil {
			out.send(api.PullEvent{Notice: "the source did not answer, so this is the last revision that it showed"})
		}
	}()
	if req.DryRun {
		pulled.Files = wireFiles(plan.Files, plan.Weights)
		return pulled, nil
	}

	pull, err := s.Store.Pull(r.Context(), plan, req.Pin)
	if err != nil {
		return api.Pulled{}, translate(err)
	}
	everyTickUntil(pull.Done(), func() {
		out.send(api.PullEvent{Model: s.wire(pull.Progress()), Notice: noticeOf(s.Store.PausedUntil(name))})
	})
	err = pull.Err()
	if device := deviceOf[req.To]; err == nil && device != "" {
		_, err = s.load(r, api.ResidentRequest{Model: req.Model, Device: device})
	}
	_ = s.Ledger.Save() // The meter reports a failure.
	pulled.Model = s.wire(pull.Progress())
	return pulled, err
}

// checkPull refuses what is wrong with a request whatever its model.
func (s *Server) checkPull(req api.PullRequest) (model.Choice, error) {
	include, includeErr := model.NewGlobs(req.Include)
	exclude, excludeErr := model.NewGlobs(req.Exclude)
	if err := errors.Join(includeErr, excludeErr); err != nil {
		return model.Choice{}, httpjson.Errorf(http.StatusBadRequest, "%v", err)
	}
	choice := model.Choice{All: req.All, Include: include, Exclude: exclude}
	device := deviceOf[req.To]
	switch {
	case device != "" && include != "":
		return choice, httpjson.Errorf(http.StatusBadRequest, "patterns pick files, and %s holds a checkpoint; name one of its files in place of --include", req.To)
	case device != "":
		return choice, translate(s.Memory.CheckDevice(device))
	case req.To != "" && req.To != api.TierDisk:
		return choice, httpjson.Errorf(http.StatusBadRequest, "cannot pull to %q; name disk, memory or gpu", req.To)
	}
	return choice, nil
}

// planPatiently is Store.Plan, and waits out each delay that a rate limit states.
func (s *Server) planPatiently(ctx context.Context, out *pullStream, name string, choice model.Choice, pinned bool) (store.Plan, error) {
	for {
		var plan store.Plan
		var err error
		planned := make(chan struct{})
		go func() {
			defer close(planned)
			plan, err = s.Store.Plan(ctx, name, choice, pinned)
		}()
		everyTickUntil(planned, func() {
			if notice := noticeOf(s.Store.PausedUntil(name)); notice != "" {
				out.send(api.PullEvent{Notice: notice})
			}
		})

		limit, ok := errors.AsType[*origin.Error](err)
		if !ok || !limit.IsRateLimit() {
			return plan, err
		}
		out.send(api.PullEvent{Notice: noticeOf(time.Now().Add(limit.After))})
		select {
		case <-time.After(limit.After):
		case <-ctx.Done():
			return plan, context.Cause(ctx)
		}
	}
}

// noticeOf explains a delay that ends then, or is empty if it has ended.
func noticeOf(end time.Time) string {
	if !end.After(time.Now()) {
		return ""
	}
	return fmt.Sprintf("the source has hit its rate limit; waiting until %s UTC, as it asks", end.UTC().Format(time.TimeOnly))
}

// everyTickUntil reports at once, and then at intervals until done is closed.
func everyTickUntil(done <-chan struct{}, report func()) {
	for tick := time.Tick(progressEvery); ; {
		report()
		select {
		case <-tick:
		case <-done:
			return
		}
	}
}
