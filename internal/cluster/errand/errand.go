// Package errand has nodes do something through the hint service, and finds out how each has fared.
//
// The service stores nothing, and may restart at any time. So an errand asks again for what a node has not
// heard of, and only a node's own word counts as done.
package errand

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	askAgainAfter = 3 * time.Second
	// patience is how long a node, or the service itself, may be away.
	patience = 30 * time.Second
)

var polls = backoff.Policy{First: 20 * time.Millisecond, Most: 500 * time.Millisecond}

// A Service makes a call of the hint service, at whichever copy answers.
type Service func(call func(*client.Hints) error) error

// Ask is a call that has an answer.
func Ask[T any](service Service, call func(*client.Hints) (T, error)) (answer T, err error) {
	err = service(func(h *client.Hints) (err error) {
		answer, err = call(h)
		return err
	})
	return answer, err
}

// tasks gives every live node, and how it has fared with the task, if one is named.
func (s Service) tasks(ctx context.Context, id string) ([]api.NodeTask, error) {
	return Ask(s, func(h *client.Hints) ([]api.NodeTask, error) { return h.Tasks(ctx, id) })
}

func hasStatus(err error, status int) bool {
	refusal, ok := errors.AsType[*api.Error](err)
	return ok && refusal.Status == status
}

// An errand is one task on some nodes.
type errand struct {
	service Service
	task    string
	nodes   []string
	// isOver reports whether a node has got far enough.
	isOver func(api.NodeTask) bool
	// repeat asks again, and gives the task to follow from then on.
	repeat func(silent []string) (task string, err error)
}

// await gives each node's last word. One that has gone, or has never answered, has failed.
func (e errand) await(ctx context.Context) ([]api.NodeTask, error) {
	words := map[string]api.NodeTask{}
	heard := map[string]time.Time{}
	began := time.Now()
	asked, answered := began, began
	for poll := 1; len(words) < len(e.nodes); poll++ {
		if !backoff.Sleep(ctx, polls.Pause(poll)) {
			return nil, context.Cause(ctx)
		}
		live, err := e.service.tasks(ctx, e.task)
		if err != nil && time.Since(answered) > patience {
			return nil, err
		}
		if err != nil {
			continue
		}
		answered = time.Now()
		silent := e.note(live, words, heard, began)
		if len(silent) > 0 && time.Since(asked) > askAgainAfter {
			asked = time.Now()
			if task, err := e.repeat(silent); err == nil { // If it goes on failing, the nodes count as silent.
				e.task = task
			}
		}
	}
	result := make([]api.NodeTask, len(e.nodes))
	for i, node := range e.nodes {
		result[i] = words[node]
	}
	return result, nil
}

// note takes one answer in, and gives the live nodes that have not heard of the task.
func (e errand) note(live []api.NodeTask, words map[string]api.NodeTask, heard map[string]time.Time, began time.Time) (silent []string) {
	byNode := make(map[string]api.NodeTask, len(live))
	for _, n := range live {
		byNode[n.Node] = n
	}
	for _, node := range e.nodes {
		n, isLive := byNode[node]
		_, hasSaid := words[node]
		switch {
		case hasSaid:
		case n.TooOld || n.State == api.TaskFailed || isLive && e.isOver(n):
			words[node] = n
		case n.State != "":
			heard[node] = time.Now()
		case time.Since(cmp.Or(heard[node], began)) > patience:
			words[node] = api.NodeTask{Node: node, Task: api.Task{State: api.TaskFailed, Error: "it does not answer; check its daemon"}}
		case isLive:
			silent = append(silent, node)
		}
	}
	return silent
}

func isDone(n api.NodeTask) bool { return n.State == api.TaskDone }

// failures joins the nodes that have the same cause.
func failures(words []api.NodeTask, mayBeOld bool) error {
	var causes []string
	nodes := map[string][]string{}
	for _, n := range words {
		cause := n.Error
		if n.TooOld && !mayBeOld {
			cause = "its daemon is too old for this; upgrade it"
		}
		if cause != "" && nodes[cause] == nil {
			causes = append(causes, cause)
		}
		nodes[cause] = append(nodes[cause], n.Node)
	}
	if len(causes) == 0 {
		return nil
	}
	for i, cause := range causes {
		causes[i] = fmt.Sprintf("on %s: %s", listOf(nodes[cause]), cause)
	}
	return errors.New(strings.Join(causes, ". And "))
}

func listOf(nodes []string) string {
	const most = 5
	if len(nodes) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(nodes[:most], ", "), len(nodes)-most)
	}
	return strings.Join(nodes, ", ")
}

// awaitNodes waits for a service that has just started to hear from its nodes. The next call meets any other failure.
func awaitNodes(ctx context.Context, service Service) {
	began := time.Now()
	for poll := 1; time.Since(began) < patience; poll++ {
		_, err := service.tasks(ctx, "")
		if !hasStatus(err, http.StatusServiceUnavailable) || !backoff.Sleep(ctx, polls.Pause(poll)) {
			return
		}
	}
}

// liveNodes gives at least one. A service that has just restarted knows none.
func liveNodes(ctx context.Context, service Service) ([]api.NodeTask, error) {
	began := time.Now()
	for poll := 1; ; poll++ {
		live, err := service.tasks(ctx, "")
		if len(live) > 0 {
			return live, nil
		}
		if time.Since(began) > patience || !backoff.Sleep(ctx, polls.Pause(poll)) {
			return nil, cmp.Or(err, errors.New("no node answers, so none has the choice; check their daemons"))
		}
	}
}

// AwaitDraining returns once the service knows whether a node is draining.
func AwaitDraining(ctx context.Context, service Service, node string, is bool) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for poll := 1; ; poll++ {
		live, err := service.tasks(ctx, "")
		if hasStatus(err, http.StatusNotFound) {
			return errors.New("it is too old for this; upgrade it")
		}
		if slices.ContainsFunc(live, func(n api.NodeTask) bool { return n.Node == node && n.Draining == is }) {
			return nil
		}
		if !backoff.Sleep(ctx, polls.Pause(poll)) {
			return cmp.Or(err, errors.New("it has had no report of this node; see `stoke status`"))
		}
	}
}
