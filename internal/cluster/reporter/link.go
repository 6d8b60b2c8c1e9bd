package reporter

import (
	"context"
	"errors"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/placement"
)

const (
	answerLimit = placement.Heartbeat + 2*time.Second
	leaveLimit  = 500 * time.Millisecond
)

// retry is slow enough that thousands of nodes do not all return at once to a service that has restarted.
var retry = backoff.Policy{First: time.Second, Most: 1500 * time.Millisecond}

var (
	errNotYet  = errors.New("not reached yet")
	errMoved   = errors.New("the service has another address now")
	errNews    = errors.New("there is a newer report")
	errNoReply = errors.New("it does not answer; check that it is not hung")
)

// A link is the conversation with one copy of the service.
type link struct {
	name      string
	hints     *client.Hints
	err       error // Of the last report.
	slowUntil time.Time
}

// runLink sends one report after another. The service holds each answer until it
// has an order or a heartbeat is due, and a change here cuts the wait short.
func (r *Reporter) runLink(ctx context.Context, base, address string, node Node) {
	hints, transport := r.newClient(base, address)
	defer transport.CloseIdleConnections()
	l := &link{name: base, hints: hints, err: errNotYet}
	if !strings.Contains(base, address) {
		l.name += " (" + address + ")"
	}
	r.mu.Lock()
	r.links[l.name] = l
	r.mu.Unlock()
	defer func() { r.leave(l, !errors.Is(context.Cause(ctx), errMoved)) }()

	var known string // The digest that the service is thought to have.
	var lastOrder int64
	failures := 0
	for ctx.Err() == nil {
		r.mu.Lock()
		report := r.report
		changed := r.changed
		healthy := l.err == nil
		r.mu.Unlock()
		report.LastOrder = lastOrder
		// A list of models is sent without waiting, so that it is known to have arrived.
		report.Wait = healthy && report.Digest == known
		if report.Wait {
			report.Models = nil
			report.Checkpoints = nil
			report.StartCaches = nil
			report.EngineStarts = nil
			report.Choices = nil
			report.Tasks = nil
		} else {
			changed = nil
		}
		answer, err := send(ctx, hints, report, changed)
		if errors.Is(err, errNews) || ctx.Err() != nil {
			continue
		}
		r.note(l, err)
		known = report.Digest
		if err != nil || answer.NeedModels {
			known = ""
		}
		if answer.Choices != nil {
			node.Adopt(answer.Choices)
		}
		for _, order := range answer.Orders {
			lastOrder = max(lastOrder, order.ID)
			if order.GiveWay {
				node.GiveWay(order.Keep, order.Namespace)
			} else {
				node.Obey(order)
			}
		}
		if err == nil {
			failures = 0
			continue
		}
		failures++
		backoff.Sleep(ctx, retry.Pause(failures))
	}
}

func send(ctx context.Context, hints *client.Hints, report api.Report, changed <-chan struct{}) (api.ReportAnswer, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-changed:
			cancel(errNews)
		case <-time.After(answerLimit):
			cancel(errNoReply)
		case <-ctx.Done():
		}
	}()
	answer, err := hints.Report(ctx, report)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return answer, err
}

// note logs only when reports start or stop getting through.
func (r *Reporter) note(l *link, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil && (l.err == nil || errors.Is(l.err, errNotYet)) {
		r.log.Warn("cannot report to the hint service; serving goes on", "hints", l.name, "cause", err)
	} else if err == nil && l.err != nil {
		r.log.Info("reporting to the hint service", "hints", l.name)
	}
	l.err = err
}

// leave ends a link, and with stopping tells the service that the node is gone.
func (r *Reporter) leave(l *link, stopping bool) {
	r.mu.Lock()
	delete(r.links, l.name)
	name := r.report.Node
	healthy := l.err == nil
	r.mu.Unlock()
	if healthy && stopping {
		ctx, cancel := context.WithTimeout(context.Background(), leaveLimit)
		defer cancel()
		_, _ = l.hints.Report(ctx, api.Report{Node: name, Leaving: true}) // If this fails, the service drops the node once it falls silent.
	}
}
