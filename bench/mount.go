package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/bench/internal/loader"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/engine/model"
)

// A mounted is one model on a running daemon.
type mounted struct {
	Options
	workload
	node   *client.Node
	name   string // Names the checkpoint, so that the folder's others are left alone.
	folder string // Under the mount.
	dir    string
	pid    int // Zero if the daemon's process cannot be seen from here.
}

// Mount measures loads of a model through a running daemon. It evicts only that
// checkpoint, and skips the states that would disturb a pin or another reader.
func Mount(ctx context.Context, node *client.Node, name string, opts Options) (*Report, error) {
	if err := opts.checkRealLoader(ctx); err != nil {
		return nil, err
	}
	status, err := node.Status(ctx)
	if err != nil {
		return nil, err
	}
	if status.Mount.Mode == api.ModeNone {
		return nil, errors.New("the daemon has no mount; start it without --no-mount")
	}
	files, err := node.Files(ctx, name)
	if err != nil {
		return nil, err
	}
	m := &mounted{Options: opts, node: node, name: name, folder: files.Dir, dir: filepath.Join(status.Mount.Path, files.Dir)}
	if err := m.choose(files); err != nil {
		return nil, err
	}
	report := newReport(opts, files.Model.Model, m.workload)
	report.Subjects = []Subject{
		{Name: stokeName, Settings: fmt.Sprintf("the running daemon at %s, in %s mode", status.Mount.Path, status.Mount.Mode)},
	}
	m.pid = visiblePID(status.PID, opts.Stoke)
	if m.pid == 0 {
		report.note("The daemon's process cannot be seen from here, so its CPU and memory are not measured.")
	}

	for _, state := range States() {
		if opts.wants(state) {
			if err := m.measureState(ctx, report, state); err != nil {
				return nil, err
			}
		}
	}
	if len(report.Results) == 0 {
		return nil, fmt.Errorf("nothing could be measured. %s", report.Notes[len(report.Notes)-1])
	}
	reference, err := m.reference(ctx)
	if err != nil {
		return nil, err
	}
	report.finish(reference)
	return report, nil
}

func (m *mounted) choose(files api.Files) error {
	hasWeights := slices.ContainsFunc(files.Files, func(f api.File) bool { return f.Role == api.RoleWeights })
	for _, f := range files.Files {
		if f.Role == api.RoleIndex && m.index == "" {
			m.index = f.Path
		} else if f.Bytes > 0 && (f.Role == api.RoleWeights || !hasWeights) {
			m.shards = append(m.shards, loader.Shard{Name: f.Path, Size: f.Bytes})
		}
	}
	if len(m.shards) == 0 {
		return fmt.Errorf("%s has no bytes to read; name another model", m.name)
	}
	if named, revision := model.CutRevision(path.Clean(m.name)); revision != "" && path.Base(named) == path.Base(files.Dir) {
		m.dir, m.name = m.dir+"@"+revision, path.Join(files.Dir+"@"+revision, m.shards[0].Name)
	} else if hasWeights && revision == "" {
		m.name = path.Join(files.Dir, m.shards[0].Name)
	}
	_, err := os.Stat(filepath.Join(m.dir, m.shards[0].Name))
	if err != nil {
		return fmt.Errorf("%w; run the benchmark where the daemon's mount can be seen", err)
	}
	return nil
}

// visiblePID guards against a daemon in another pid namespace, whose number names
// some other process here.
func visiblePID(pid int, self string) int {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	if comm := strings.TrimSpace(string(name)); comm == "" || !strings.HasPrefix(filepath.Base(self), comm) && comm != stokeName {
		return 0
	}
	return pid
}

func (m *mounted) measureState(ctx context.Context, report *Report, state string) error {
	if state == Memory || state == GPU {
		return m.measureResident(ctx, report, state)
	}
	for run := range m.Runs {
		for i, pattern := range m.patterns() {
			err := m.enter(ctx, state, run+i == 0)
			refusal, ok := errors.AsType[*api.Error](err)
			if ok && (refusal.Status == http.StatusConflict || refusal.Status == http.StatusInsufficientStorage) {
				report.note("The %s state is skipped: %v.", state, err)
				return nil
			} else if err != nil {
				return err
			}
			if state == Cold {
				m.rest(ctx)
			}
			s, err := m.measure(ctx, pattern)
			report.record(stokeName, pattern, state, s, err)
			if ctx.Err() != nil {
				return ctx.Err()
			}
		}
	}
	return nil
}

// enter puts the model in a state. The daemon's refusals come first, so that the
// pages of a model in use are left alone.
func (m *mounted) enter(ctx context.Context, state string, first bool) (err error) {
	if state != Cold && first {
		if _, err := m.node.Pull(ctx, api.ModelRequest{Model: m.name}, nil); err != nil {
			return err
		}
	}
	switch {
	case state == Cold:
		_, err = m.node.Evict(ctx, m.name)
	case state == Disk:
		_, err = m.node.DropPages(ctx, m.name)
	case first:
		_, err = m.sum(ctx, m.dir)
		return err
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return m.drop(m.dir)
}

func (m *mounted) measure(ctx context.Context, pattern string) (*sample, error) {
	before, err := m.node.Status(ctx)
	if err != nil {
		return nil, err
	}
	limited, cancel := m.limit(ctx)
	defer cancel()
	s, err := m.load(limited, m.workload, m.dir, pattern, m.pid, nil)
	if err != nil {
		return nil, err
	}
	after, statusErr := m.node.Status(ctx)
	fetches, err := m.node.Fetches(ctx)
	s.OriginRequests, s.OriginBytes = after.Origin.Requests-before.Origin.Requests, after.Origin.Bytes-before.Origin.Bytes
	s.addFetches(m.workload, m.folder, fetches)
	return s, errors.Join(statusErr, err)
}

// reference gives the checksum that the loads must match: that of a plain read,
// after the daemon has checked its files against the hashes taken on arrival.
func (m *mounted) reference(ctx context.Context) (uint64, error) {
	verified, err := m.node.Verify(ctx, m.name)
	if err != nil {
		return 0, err
	}
	if slices.ContainsFunc(verified.Models, func(v api.Verdict) bool { return v.DamagedBytes > 0 }) {
		return 0, errors.New("the cache held damaged bytes, so the runs cannot be trusted; check the disk, and run the benchmark again")
	}
	return m.sum(ctx, m.dir)
}
