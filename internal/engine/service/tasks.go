package service

// What the hint service asks of a node, and how the node has fared with it.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	maxRunningTasks = 64
	maxEndedTasks   = 64
	maxErrorBytes   = 1024
)

var (
	wholeNodeOperator = tenant.Caller{{Role: tenant.Operator}}
	honourAgain       = backoff.Policy{First: 2 * time.Second, Most: time.Minute}

	errTooManyTasks = fmt.Errorf("the node is at its limit of %d orders under way; try again when some have ended", maxRunningTasks)
	errStale        = errors.New("its source does not answer, so it cannot tell which revision is the current one")
)

// tasks are the latest ones, the oldest first.
type tasks struct {
	mu   sync.Mutex
	list []api.Task
}

func hasEnded(t api.Task) bool { return t.State == api.TaskDone || t.State == api.TaskFailed }

func (all *tasks) snapshot() []api.Task {
	all.mu.Lock()
	defer all.mu.Unlock()
	return slices.Clone(all.list)
}

// take reports whether a task is new. An order may come again, as from each copy of the hint service.
func (all *tasks) take(id string) (isNew bool, err error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	running := 0
	for _, t := range all.list {
		if t.ID == id {
			return false, nil
		}
		if !hasEnded(t) {
			running++
		}
	}
	if running >= maxRunningTasks {
		return true, errTooManyTasks
	}
	all.list = append(all.list, api.Task{ID: id, State: api.TaskTaken})
	return true, nil
}

func (all *tasks) set(task api.Task) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.list = append(slices.DeleteFunc(all.list, func(t api.Task) bool { return t.ID == task.ID }), task)
	spare := len(slices.DeleteFunc(slices.Clone(all.list), func(t api.Task) bool { return !hasEnded(t) })) - maxEndedTasks
	if spare > 0 {
		oldest := slices.IndexFunc(all.list, hasEnded)
		all.list = slices.Delete(all.list, oldest, oldest+1)
	}
}

func (s *Service) noteTask(task api.Task) {
	s.tasks.set(task)
	s.store.Notify()
}

func (s *Service) endTask(task api.Task, err error) {
	task.State = api.TaskDone
	if err != nil {
		task.State = api.TaskFailed
		task.Error = strings.ToValidUTF8(err.Error()[:min(len(err.Error()), maxErrorBytes)], "")
	}
	s.noteTask(task)
}

// Obey starts to pull what the hint service has ordered, and does not wait.
func (s *Service) Obey(order api.Order) {
	name, err := s.path(order.Model)
	if order.Task == "" {
		if err == nil {
			s.store.Prefetch(name)
		}
		return
	}
	task := api.Task{ID: order.Task, State: api.TaskTaken}
	isNew, busy := s.tasks.take(task.ID)
	switch {
	case !isNew:
	case err != nil || busy != nil:
		s.endTask(task, errors.Join(err, busy))
	default:
		s.store.Notify()
		s.store.Go(func(ctx context.Context) {
			err := s.carryOut(ctx, order, name, &task)
			s.endTask(task, err)
		})
	}
}

func (s *Service) carryOut(ctx context.Context, order api.Order, name string, task *api.Task) error {
	if order.StartCache != "" {
		return s.store.FetchStartCache(ctx, name, order.StartCache)
	}
	isStale := false
	req := api.PullRequest{ModelRequest: api.ModelRequest{Model: name, All: order.All, Pin: order.Pin, To: order.To}}
	_, err := s.pull(ctx, wholeNodeOperator, req, func(api.PullEvent) {}, func(plan *store.Plan) {
		plan.FromPeers = order.FromPeers
		isStale = plan.Stale
		task.Exact = plan.Exact
		task.Revision = plan.Revision
		if !isStale {
			task.State = api.TaskFetching
			s.noteTask(*task)
		}
	})
	if err == nil && isStale {
		return errStale
	}
	return err
}

// Adopt puts the fleet's choices in force, and does not wait for their bytes.
func (s *Service) Adopt(fleet []api.Choice) {
	news, err := s.store.AdoptChoices(fleet)
	for _, c := range news {
		s.honour(c.Model, choice.Task(c), err)
	}
}

// honour tries until it succeeds. The task, if there is one, has the last try's result, or else unsaved.
func (s *Service) honour(name, id string, unsaved error) {
	if id != "" {
		s.noteTask(api.Task{ID: id, State: api.TaskFetching})
	}
	s.store.Go(func(ctx context.Context) {
		for failures := 1; ; failures++ {
			named, err := s.store.Honour(ctx, name)
			if id != "" {
				s.endTask(api.Task{ID: id, Exact: named.Exact, Revision: named.Revision}, errors.Join(err, unsaved))
			}
			if err != nil && failures == 1 && ctx.Err() == nil {
				s.opts.Log.Warn("cannot get the revision that `stoke use` chose; trying again", "model", name, "cause", err)
			}
			isChosen := slices.Contains(s.store.ChosenModels(), name)
			if err == nil || !isChosen || !backoff.Sleep(ctx, honourAgain.Pause(failures)) {
				return
			}
		}
	})
}

// HonourChoices finishes what the last daemon may have left. Call it once peers can be found.
func (s *Service) HonourChoices() {
	for _, name := range s.store.ChosenModels() {
		s.honour(name, "", nil)
	}
}
