package reporter

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/placement"
)

const (
	answerLimit = placement.Heartbeat + 2*time.Second
	retryAfter  = time.Second
	leaveLimit  = 500 * time.Millisecond
)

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
	for ctx.Err() == nil {
		r.mu.Lock()
		report, changed, healthy := r.report, r.changed, l.err == nil
		r.mu.Unlock()
		// A list of models is sent without waiting, so that it is known to have arrived.
		if report.LastOrder, report.Wait = lastOrder, healthy && report.Digest == known; report.Wait {
			report.Models = nil
			report.Checkpoints = nil
		} else {
			changed = nil
		}
		answer, err := send(ctx, hints, report, changed)
		if errors.Is(err, errNews) || ctx.Err() != nil {
			continue
		}
		r.note(l, err)
		if known = report.Digest; err != nil || answer.NeedModels {
			known = ""
		}
		for _, order := range answer.Orders {
			if lastOrder = max(lastOrder, order.ID); order.GiveWay {
				node.GiveWay(order.Keep)
			} else {
				node.Prefetch(order.Model)
			}
		}
		if err != nil {
			select {
			case <-time.After(retryAfter/4 + rand.N(retryAfter)): // Not all at once after a restart.
			case <-ctx.Done():
			}
		}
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
	name, healthy := r.report.Node, l.err == nil
	r.mu.Unlock()
	if healthy && stopping {
		ctx, cancel := context.WithTimeout(context.Background(), leaveLimit)
		defer cancel()
		_, _ = l.hints.Report(ctx, api.Report{Node: name, Leaving: true}) // Silence says the same, later.
	}
}
