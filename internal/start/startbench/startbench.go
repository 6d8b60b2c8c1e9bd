// Package startbench times a real server to its first token, from each state that a node can be in.
package startbench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"path"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/util/backoff"
)

// The states.
const (
	Plain      = "plain"       // No `stoke run`. The caches are empty, as in a new container, and the weights are in memory.
	Cold       = "cold"        // The node has nothing.
	Weights    = "weights"     // It has the weights in memory, and no start cache.
	Warm       = "warm"        // It has both.
	StartCache = "start-cache" // It has the start cache, and no weights.
	Peer       = "peer"        // It has nothing, and another node has both.
)

// States are all of them, in the order that they are measured. Each leaves what the next needs.
func States() []string { return []string{Plain, Cold, Weights, Warm, StartCache, Peer} }

// Options say what to measure.
type Options struct {
	Model   string
	Command []string
	States  []string
	Runs    int
	Timeout time.Duration // For each start.

	Ready   *url.URL
	Request string // Where to ask for a token. Empty is /v1/completions beside Ready.
	Body    string // Empty is a completion of one token.

	Stoke      string   // The binary.
	RunFlags   []string // For `stoke run`.
	TempDir    string
	Node       *client.Node
	PeerSocket string // That of another daemon, to be the peer. May be empty.
	PeerNode   *client.Node
	Progress   io.Writer
}

type bench struct {
	Options
	files api.Files
	mount string

	isWarm bool // The last start has left a start cache.
}

// Measure takes the states in turn, and then again, so that a noisy minute does not fall on one of them.
func Measure(ctx context.Context, opts Options) (*Report, error) {
	b := &bench{Options: opts}
	status, err := b.Node.Status(ctx)
	if err != nil {
		return nil, err
	}
	if status.Mount.Mode == api.ModeNone {
		return nil, fmt.Errorf("the daemon has no mount for the engine to read: %s", status.Mount.Reason)
	}
	b.mount = status.Mount.Path
	b.files, err = b.Node.Files(ctx, b.Model)
	if err != nil {
		return nil, err
	}

	report := &Report{Model: b.files.Model.Model, Revision: b.files.Revision, Bytes: b.files.TotalBytes}
	for run := range b.Runs {
		for _, state := range States() {
			if !slices.Contains(b.States, state) {
				continue
			}
			start, err := b.measure(ctx, state)
			if err != nil {
				return nil, fmt.Errorf("the %s start: %w", state, err)
			}
			fmt.Fprintf(b.Progress, "%s, run %d: %.1f s to the first token\n", state, run+1, start.FirstToken)
			report.Starts = append(report.Starts, start)
		}
	}
	report.finish()
	return report, nil
}

func (b *bench) measure(ctx context.Context, state string) (Start, error) {
	if err := b.arrange(ctx, state); err != nil {
		return Start{}, err
	}
	start, err := b.start(ctx, state)
	if err != nil {
		return Start{}, err
	}
	if state == Peer && b.PeerNode != nil { // Or it would make the next cold start a warm one.
		_, err = b.PeerNode.Evict(ctx, b.files.Model.Model)
		backoff.Sleep(ctx, reportLag)
	}
	return start, errors.Join(err, checkState(start))
}

// arrange puts the node in a state.
func (b *bench) arrange(ctx context.Context, state string) error {
	needsStartCache := state == Warm || state == StartCache || state == Peer && b.PeerNode != nil
	if needsStartCache && !b.isWarm {
		fmt.Fprintln(b.Progress, "one start that is not counted, to make the start cache")
		if _, err := b.start(ctx, Weights); err != nil {
			return err
		}
	}
	switch state {
	case Cold:
		return b.evictAll(ctx)
	case Peer:
		return b.leaveToPeer(ctx)
	case StartCache:
		return b.evictWeights(ctx)
	case Weights:
		if _, err := b.Node.EvictStartCaches(ctx, b.files.Model.Model); err != nil {
			return err
		}
	}
	return b.readWeights(ctx)
}

func (b *bench) evictAll(ctx context.Context) error {
	_, err := b.Node.Evict(ctx, b.files.Model.Model)
	return err
}

// evictWeights names a file, which leaves the model's start caches alone.
func (b *bench) evictWeights(ctx context.Context) error {
	if b.files.Dir != b.files.Model.Model {
		return errors.New("a model that is one file cannot be evicted without its start cache; leave this state out")
	}
	for _, f := range b.files.Files {
		if f.Role != api.RoleWeights {
			continue
		}
		if _, err := b.Node.Evict(ctx, path.Join(b.files.Dir, f.Path)); err != nil {
			return err
		}
	}
	return nil
}

// reportLag is ample for a node's report to reach the hint service.
const reportLag = 2 * time.Second

// leaveToPeer has the peer take the model and its start cache from this node, and then evicts them here.
func (b *bench) leaveToPeer(ctx context.Context) error {
	if b.PeerNode != nil {
		backoff.Sleep(ctx, reportLag)
		if err := b.restoreOnPeer(ctx); err != nil {
			return err
		}
		if _, err := b.PeerNode.Pull(ctx, api.ModelRequest{Model: b.files.Model.Model}, nil); err != nil {
			return err
		}
	}
	err := b.evictAll(ctx)
	backoff.Sleep(ctx, reportLag)
	return err
}

// checkState refuses a figure that is not of the state that it names.
func checkState(start Start) error {
	const otherNode = "evict the model on the other nodes, or measure on a daemon without --hints"
	wantsHit := start.State == Warm || start.State == StartCache || start.State == Peer
	switch {
	case start.State == Plain:
		return nil
	case start.State == Peer && start.Peer == "":
		return fmt.Errorf("no peer gave a start cache; run the same command on another node first, or give --peer-socket (%s)", start.said)
	case wantsHit && start.StartCache != launch.Hit:
		return fmt.Errorf("it was no hit (%s)", start.said)
	case !wantsHit && start.StartCache == launch.Hit:
		return fmt.Errorf("it was no miss; %s (%s)", otherNode, start.said)
	case !wantsHit && start.StartCache != launch.Miss:
		return fmt.Errorf("it was no miss (%s)", start.said)
	}
	return nil
}
