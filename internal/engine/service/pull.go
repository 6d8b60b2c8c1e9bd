package service

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/backoff"
)

const progressEvery = 100 * time.Millisecond

var deviceOf = map[api.Tier]string{api.TierMemory: gpuload.Host, api.TierGPU: "cuda:0"}

// Pulled is an api.Pulled whose rows are still to be made.
type Pulled struct {
	api.Model
	Files   iter.Seq[api.File] // Nil unless it was a dry run.
	LeftOut iter.Seq[api.LeftOut]
}

// Pull brings a model to the tier asked for, until ctx ends. It calls tell, on its own
// goroutine, with progress and notices. A pull that fails on its way still gives its Model.
func (s *Service) Pull(ctx context.Context, caller tenant.Caller, req api.PullRequest, tell func(api.PullEvent)) (Pulled, error) {
	return s.pull(ctx, caller, req, tell, func(*store.Plan) {})
}

// pull calls planned before it fetches anything.
func (s *Service) pull(
	ctx context.Context, caller tenant.Caller, req api.PullRequest, tell func(api.PullEvent), planned func(*store.Plan),
) (Pulled, error) {
	choice, err := s.checkPull(req)
	if err != nil {
		return Pulled{}, err
	}
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return Pulled{}, err
	}
	plan, err := s.planPatiently(ctx, name, choice, req.Pin, tell)
	if err != nil {
		return Pulled{}, classify(err)
	}
	if err := s.opts.ReserveWork.take(ctx, fileCost*int64(len(plan.Files)+len(plan.Omitted))); err != nil {
		return Pulled{}, err
	}

	planned(&plan)
	pulled := Pulled{Model: s.describe(plan.Model)}
	if req.DryRun {
		pulled.Files = fileRows(plan.Files, plan.Weights)
	} else {
		pulled.Model, err = s.fetch(ctx, caller, req, name, plan, tell)
		if err != nil {
			return pulled, err
		}
	}
	pulled.LeftOut = rowsOf(plan.Omitted, func(f model.Omission) api.LeftOut {
		return api.LeftOut{Path: f.Path, Bytes: f.Size, Reason: string(f.Reason)}
	})
	if plan.Stale {
		tell(api.PullEvent{Notice: "the source did not answer, so this is the last revision that it showed"})
	}
	if plan.Chosen && !strings.Contains(name, "@") {
		tell(api.PullEvent{Notice: "`stoke use` has chosen this revision, whatever the source has"})
	}
	return pulled, nil
}

// fetch carries out a pull's plan.
func (s *Service) fetch(
	ctx context.Context, caller tenant.Caller, req api.PullRequest, name string, plan store.Plan, tell func(api.PullEvent),
) (api.Model, error) {
	pull, err := s.store.Pull(ctx, plan, req.Pin)
	if err != nil {
		return api.Model{}, classify(err)
	}
	everyTickUntil(pull.Done(), func() {
		tell(api.PullEvent{Model: s.describe(pull.Progress()), Notice: noticeOf(s.store.PausedUntil(name))})
	})
	err = pull.Err()
	if err != nil {
		err = &Error{SourceFailed, err.Error()}
	} else if device := deviceOf[req.To]; device != "" {
		_, err = s.Load(ctx, caller, api.ResidentRequest{Model: req.Model, Device: device})
	}
	_ = s.opts.Ledger.Save() // The meter reports a failure.
	return s.describe(pull.Progress()), err
}

// checkPull refuses what is wrong with a request whatever its model.
func (s *Service) checkPull(req api.PullRequest) (model.Choice, error) {
	include, includeErr := model.NewGlobs(req.Include)
	exclude, excludeErr := model.NewGlobs(req.Exclude)
	if err := errors.Join(includeErr, excludeErr); err != nil {
		return model.Choice{}, errorf(Invalid, "%v", err)
	}
	if err := checkPatterns(include, exclude); err != nil {
		return model.Choice{}, err
	}
	choice := model.Choice{All: req.All, Include: include, Exclude: exclude}
	device := deviceOf[req.To]
	switch {
	case device != "" && include != "":
		return choice, errorf(Invalid, "patterns pick files, and %s holds a checkpoint; name one of its files in place of --include", req.To)
	case device != "":
		return choice, classify(s.memory.CheckDevice(device))
	case req.To != "" && req.To != api.TierDisk:
		return choice, errorf(Invalid, "cannot pull to %.40q; name disk, memory or gpu", req.To)
	}
	return choice, nil
}

// planPatiently is Store.Plan, and waits out each delay that a rate limit states.
func (s *Service) planPatiently(
	ctx context.Context, name string, choice model.Choice, pinned bool, tell func(api.PullEvent),
) (store.Plan, error) {
	for {
		var plan store.Plan
		var err error
		planned := make(chan struct{})
		go func() {
			defer close(planned)
			plan, err = s.store.Plan(ctx, name, choice, pinned)
		}()
		everyTickUntil(planned, func() {
			if notice := noticeOf(s.store.PausedUntil(name)); notice != "" {
				tell(api.PullEvent{Notice: notice})
			}
		})

		limit, ok := errors.AsType[*origin.Error](err)
		if !ok || !limit.IsRateLimit() {
			return plan, err
		}
		tell(api.PullEvent{Notice: noticeOf(time.Now().Add(limit.After))})
		if !backoff.Sleep(ctx, limit.After) {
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
	tick := time.Tick(progressEvery)
	for {
		report()
		select {
		case <-tick:
		case <-done:
			return
		}
	}
}

// Mirror keeps the models pinned and whole, as Store.Mirror does.
func (s *Service) Mirror(models []string, interval time.Duration) error {
	names, err := s.Paths(models)
	if err != nil {
		return errorf(Invalid, "models: %v", err)
	}
	return s.store.Mirror(names, interval)
}
