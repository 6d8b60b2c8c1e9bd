package bench

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/bench/internal/loader"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/util/backoff"
)

const attachPattern = "attach"

// measureResident times attaches. In RAM that includes reading every byte. On a GPU
// it ends at the handle, since importing that takes a CUDA client.
func (m *mounted) measureResident(ctx context.Context, report *Report, state string) error {
	req := api.ResidentRequest{Model: m.name, Device: map[string]string{Memory: api.DeviceHost, GPU: "cuda:0"}[state]}
	before, err := m.node.Residents(ctx)
	if err != nil {
		return err
	}
	loaded, err := m.node.Load(ctx, req)
	if err != nil {
		report.note("The %s state is skipped: %v.", state, err)
		return ctx.Err()
	}
	for range m.Runs {
		s, err := m.attach(ctx, req)
		report.record(stokeName, attachPattern, state, s, err)
	}
	if state == GPU {
		report.note("The gpu state is timed up to the handle, and its bytes are not checked; `make gpu-check` does both.")
	}
	if !slices.ContainsFunc(before.Residents, func(r api.Resident) bool { return r.Model == loaded.Model && r.Device == loaded.Device }) {
		m.unload(ctx, req)
	}
	return nil
}

// unload tries for about half a second, since the last lease ends a moment after its close.
func (m *mounted) unload(ctx context.Context, req api.ResidentRequest) {
	const tries = 10
	pauses := backoff.Policy{First: 10 * time.Millisecond, Most: 100 * time.Millisecond}
	for failures := 1; failures <= tries; failures++ {
		_, err := m.node.Unload(ctx, req)
		if err == nil || !backoff.Sleep(ctx, pauses.Pause(failures)) {
			return
		}
	}
}

func (m *mounted) attach(ctx context.Context, req api.ResidentRequest) (*sample, error) {
	ctx, cancel := m.limit(ctx)
	defer cancel()
	s := &sample{began: time.Now()}
	a, err := m.node.Attach(ctx, req)
	if err != nil {
		return nil, err
	}
	defer a.Close()
	s.Seconds = s.since(time.Now())
	if req.Device != api.DeviceHost {
		return s, nil
	}
	data, err := unix.Mmap(int(a.File.Fd()), 0, int(a.MapBytes), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Munmap(data) }() // It fails only for a bad address.
	s.FirstByteSeconds = s.since(time.Now())
	s.FirstTensorSeconds = s.FirstByteSeconds
	loader.Sum(0, 0, data)
	s.Seconds, s.compared = s.since(time.Now()), true
	return s, m.sameTensors(a, data)
}

// sameTensors compares an arena with the files under the mount, which it follows in order.
func (m *mounted) sameTensors(a *client.Attachment, data []byte) error {
	tensors, buf := a.Tensors, make([]byte, 4<<20)
	for _, shard := range m.shards {
		h, _, err := weights.ParseFile(filepath.Join(m.dir, shard.Name))
		if err != nil {
			return err
		}
		f, err := os.Open(filepath.Join(m.dir, shard.Name))
		if err != nil {
			return err
		}
		defer f.Close()
		for _, t := range h.Tensors {
			if len(tensors) == 0 || !isTensor(tensors[0], t) {
				return fmt.Errorf("%w: tensor %q", errWrongBytes, t.Name)
			}
			for done := int64(0); done < t.Size; done += int64(len(buf)) {
				want := buf[:min(int64(len(buf)), t.Size-done)]
				if _, err := f.ReadAt(want, t.Offset+done); err != nil {
					return err
				} else if !bytes.HasPrefix(data[tensors[0].Offset+done:], want) {
					return errWrongBytes
				}
			}
			tensors = tensors[1:]
		}
	}
	return nil
}

// isTensor allows for a name that starts with its component.
func isTensor(got api.Tensor, want weights.Tensor) bool {
	named := got.Name == want.Name || got.Name == path.Join(got.Component, want.Name)
	return named && got.Bytes == want.Size
}
