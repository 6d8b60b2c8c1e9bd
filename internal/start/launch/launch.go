// Package launch is `stoke run`. It has the daemon fetch a model, restores a start cache into a
// plain folder, runs a command, and saves the folder once the engine is ready.
//
// Nothing that goes wrong with the daemon or the start cache keeps the command from running.
package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
)

// A launch is one run of a command.
type launch struct {
	*Options
	events *eventLog

	modelPath string
	run       *client.Run // Nil if the daemon gave none.
	cache     *startCache // The same.
}

// Run gives the command's exit status, as a shell would.
func Run(opts *Options) int {
	l := &launch{Options: opts, events: openEvents(opts.eventsFile)}
	signals := catchSignals()
	defer l.close()

	ctx, cancel := context.WithTimeoutCause(signals.stopping, opts.timeout,
		fmt.Errorf("the daemon did not give one within %v; check `stoke status`, or raise --timeout", opts.timeout))
	found, err := l.prepare(ctx)
	cancel()
	if status, isStopped := signals.stopStatus(); isStopped {
		return status
	}
	if err != nil {
		found = Event{StartCache: None, Text: fmt.Sprintf("no start cache: %v; the command runs without one", err)}
	}
	found.Event = Started
	l.events.say(found)

	probe := newProbe(opts.ready)
	engine, err := startProcess(l.commandLine(), l.environment(), signals)
	if err != nil {
		fmt.Fprintf(os.Stderr, "stoke: %v\n", err)
		return statusOfStartError(err)
	}
	l.follow(engine, probe, signals)
	return engine.status
}

func (l *launch) close() {
	if l.run != nil {
		l.run.Close()
	}
	if l.cache != nil {
		l.cache.folder.leave()
	}
	l.events.close()
}

// prepare declares the load, and restores the start cache. It sets modelPath whatever happens.
func (l *launch) prepare(ctx context.Context) (found Event, err error) {
	socket, name := l.locate()
	node := client.NewNode(socket).WithToken(l.token)
	software := inspect("/", l.Command)
	variables := freeVariables(software)
	request := api.RunRequest{Model: name, Key: keyOf(l.Options, software, variables)}

	l.run, err = node.Run(ctx, request)
	l.modelPath = l.pathOfModel(ctx, node)
	if err != nil {
		return found, err
	}
	if l.ready == nil { // Nothing would say when the start is over.
		l.run.Close()
	}
	if l.run.Outdated {
		l.events.say(Event{Event: Noticed, Text: l.run.Model + " has a newer revision; this start gets the last, since another is loading that"})
	}
	if l.run.StartCache == "" {
		return found, errors.New(l.run.NoStartCache)
	}

	request.Model = l.run.Exact
	cache := &startCache{node: node, request: request, program: filepath.Base(l.Command[0]), variables: variables, events: l.events}
	found, err = cache.open(ctx, l.tempDir, l.run.StartCache)
	if err == nil {
		l.cache = cache
	}
	return found, err
}

// The names that the CSI driver gives a volume's filesystem and its socket.
const (
	volumeSource = "stoke-attach"
	volumeSocket = ".stoke.sock"
)

// locate gives the socket to ask, and the model's name there. In a pod, a path in a volume means that volume's.
func (l *launch) locate() (socket, name string) {
	if !filepath.IsAbs(l.Model) {
		return l.socket, l.Model
	}
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Source != volumeSource, false })
	for _, volume := range slices.Backward(mounts) {
		if rel, isInside := relativeTo(volume.Mountpoint, l.Model); isInside {
			return filepath.Join(volume.Mountpoint, volumeSocket), strings.TrimSuffix("./"+rel, "/.")
		}
	}
	if rel, isInside := relativeTo(l.mount, l.Model); isInside {
		return l.socket, rel
	}
	return l.socket, l.Model
}

func relativeTo(dir, path string) (rel string, isInside bool) {
	rel, err := filepath.Rel(dir, path)
	return rel, err == nil && filepath.IsLocal(rel)
}

func (l *launch) pathOfModel(ctx context.Context, node *client.Node) string {
	switch {
	case filepath.IsAbs(l.Model):
		return filepath.Clean(l.Model)
	case l.mount != "":
		return filepath.Join(l.mount, l.Model)
	case l.run != nil && l.run.Path != "":
		return l.run.Path
	}
	status, _ := node.Status(ctx) // A daemon that has refused the model may still say where its mount is.
	return filepath.Join(cmp.Or(status.Mount.Path, "/models"), l.Model)
}

func (l *launch) commandLine() []string {
	if l.literal {
		return l.Command
	}
	return WithModel(l.Command, l.modelPath)
}

// WithModel puts a model's path in place of each {}. An argument that is JSON keeps its empty objects.
func WithModel(command []string, path string) []string {
	line := slices.Clone(command)
	for i, arg := range line {
		if !isJSON(arg) {
			line[i] = strings.ReplaceAll(arg, "{}", path)
		}
	}
	return line
}

// isJSON judges an argument, or the value of one like --flag=VALUE. A bare {} does not count.
func isJSON(arg string) bool {
	if _, value, hasValue := strings.Cut(arg, "="); hasValue && strings.HasPrefix(arg, "-") {
		arg = value
	}
	return arg != "{}" && json.Valid([]byte(arg))
}

// environment also passes on how to reach the daemon, for the Python client.
func (l *launch) environment() []string {
	env := os.Environ()
	if l.socketIsGiven {
		env = append(env, "STOKE_SOCKET="+l.socket)
	}
	if l.tokenFile != "" {
		env = append(env, "STOKE_TOKEN_FILE="+l.tokenFile)
	}
	if l.cache != nil {
		env = append(env, settings(l.cache.variables, l.cache.folder.path)...)
	}
	return env
}

// follow returns when the engine has ended, and what is to be saved has been.
func (l *launch) follow(engine *process, probe *probe, signals *signals) {
	isReady := probe.await(engine.running)
	if isReady {
		l.noteReady()
	}
	if l.cache == nil {
		<-engine.running.Done()
		return
	}
	if isReady {
		l.cache.saveWhileRunning(signals.abandoned, engine)
	}
	<-engine.running.Done()

	_, wasStopped := signals.stopStatus()
	switch {
	case engine.status == 0 && !wasStopped:
		l.cache.saveAtExit(signals.abandoned)
	case !isReady:
		l.events.say(Event{Event: NotSaved, Text: "start cache: not saved, since " + probe.explainEnd(wasStopped)})
	}
}

func (l *launch) noteReady() {
	l.events.record(Event{Event: Ready})
	if l.run == nil {
		return
	}
	if l.cache == nil {
		l.run.Close()
		return
	}
	_ = l.run.Ready(l.cache.generation > 0) // A daemon that has restarted meanwhile just lacks this figure.
}
