package gpuload

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/sim/synth"
)

const mib = 1 << 20

func newManager(t *testing.T, hostBudget int64) *Manager {
	m := New(Options{
		HostBudget: hostBudget,
		GPUBudget:  func(total int64) int64 { return total / 2 },
		Changed:    func() {},
		Log:        slog.New(slog.DiscardHandler),
	})
	t.Cleanup(func() {
		if _, err := m.Unload("", func(Resident) bool { return true }); err != nil {
			t.Error(err)
		}
	})
	return m
}

var opens atomic.Int32

type testFile struct{ synth.Content }

func (f testFile) Size() int64 { return f.Content.Size }
func (f testFile) Close()      {}

func (f testFile) ReadAt(_ context.Context, p []byte, off int64) error {
	if f.Seed == failingSeed && off+int64(len(p)) > mib {
		return errors.New("the source is down")
	}
	_, err := f.Content.ReadAt(p, off)
	return err
}

const failingSeed = 666

func request(name, device string, files synth.Model) Request {
	c := Checkpoint{Model: name, Revision: "r", Name: "c", Open: func(_ context.Context, file string) (File, error) {
		opens.Add(1)
		return testFile{files[file]}, nil
	}}
	for file := range files {
		if !strings.HasSuffix(file, ".json") {
			c.Files = append(c.Files, file)
		}
	}
	slices.Sort(c.Files)
	return Request{Checkpoint: c, Device: device}
}

func ofSize(size int64) synth.Model {
	return synth.Model{"w.safetensors": synth.Safetensors([]synth.Tensor{{Name: "t", Shape: []int64{size / 2}}}, uint64(size))}
}

func raw(header string, data int64) synth.Content {
	head := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	return synth.Content{Head: head, Size: int64(len(head)) + data}
}

func attach(t *testing.T, m *Manager, req Request) *Lease {
	t.Helper()
	lease, err := m.Attach(t.Context(), req)
	if err != nil {
		t.Fatal(err)
	}
	return lease
}

// contents reads through the shared descriptor, which the fake driver also backs with a memfd.
func contents(l *Lease) map[string][]byte {
	all := map[string][]byte{}
	for _, tensor := range l.Tensors {
		all[tensor.Name], _ = io.ReadAll(io.NewSectionReader(l.File, tensor.Offset, tensor.Bytes))
	}
	return all
}

func eachTensor(files synth.Model, f func(weights.Tensor, []byte)) {
	for name, c := range files {
		if h, err := weights.Parse(weights.FormatOf(name), c.Reader(), c.Size); err == nil {
			for _, tensor := range h.Tensors {
				data, _ := io.ReadAll(io.NewSectionReader(c, tensor.Offset, tensor.Size))
				f(tensor, data)
			}
		}
	}
}

func checkLoad(t *testing.T, m *Manager, req Request, files synth.Model) {
	t.Helper()
	lease := attach(t, m, req)
	defer lease.Release()
	got := contents(lease)
	eachTensor(files, func(tensor weights.Tensor, want []byte) {
		if data, ok := got[tensor.Name]; !ok || !bytes.Equal(data, want) {
			t.Errorf("tensor %q is wrong", tensor.Name)
		}
	})
	if i := slices.IndexFunc(lease.Tensors, func(tensor Tensor) bool { return tensor.Offset%alignment != 0 }); i >= 0 {
		t.Errorf("%+v is not aligned", lease.Tensors[i])
	}
}

func where(m *Manager) string {
	var list []string
	for _, r := range m.Residents() {
		list = append(list, r.Model+"@"+r.Device[:3])
	}
	slices.Sort(list)
	return strings.Join(list, " ")
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v; want %q", err, want)
	}
}

var odd = synth.Model{"w.safetensors": raw(
	`{"u":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"m":{"dtype":"F32","shape":[2,2],"data_offsets":[3,19]},
	"s":{"dtype":"F8_E8M0","shape":[],"data_offsets":[19,20]},"z":{"dtype":"F16","shape":[0],"data_offsets":[20,20]}} `, 20)}

func TestEveryTensorArrives(t *testing.T) {
	m := newManager(t, 100*mib)
	for name, files := range map[string]synth.Model{
		"odd": odd, "large": ofSize(9*mib + 2), "sharded": synth.Llama(synth.Spec{Size: 8 * mib, Shards: 3}),
		"gguf": synth.Llama(synth.Spec{Size: 4 * mib, Shards: 2, GGUF: true}),
	} {
		checkLoad(t, m, request(name, Host, files), files)
	}
}

func TestRanksTogetherMakeTheModel(t *testing.T) {
	m, files := newManager(t, 100*mib), synth.Model{"w.safetensors": synth.Safetensors([]synth.Tensor{
		{Name: "q_proj.weight", Shape: []int64{8, 6}}, {Name: "o_proj.weight", Shape: []int64{3000, 1024}},
		{Name: "o_proj.bias", Shape: []int64{5}},
		{Name: "down_proj.weight", Shape: []int64{2, 5 * mib}}, {Name: "norm", Shape: []int64{7}},
	}, 1)}
	var ranks []map[string][]byte
	req := request("m", Host, files)
	for rank := range 2 {
		req.Slicing = Slicing{Rank: rank, Ranks: 2}
		lease := attach(t, m, req)
		defer lease.Release()
		ranks = append(ranks, contents(lease))
	}
	eachTensor(files, func(tensor weights.Tensor, want []byte) {
		a, b := ranks[0][tensor.Name], ranks[1][tensor.Name]
		joined := a
		if rows := map[string]int{"q_proj.weight": 1, "o_proj.weight": 3000, "down_proj.weight": 2}[tensor.Name]; rows > 0 {
			joined = nil
			for row, run := 0, len(a)/rows; row < rows; row++ {
				joined = append(append(joined, a[row*run:][:run]...), b[row*run:][:run]...)
			}
		}
		if !bytes.Equal(joined, want) {
			t.Errorf("%s is wrong", tensor.Name)
		}
	})
	req.Slicing.Ranks = 3
	_, err := m.Attach(t.Context(), req)
	expectError(t, err, "does not split evenly")
}

func TestABadLoadLeavesTheRestAlone(t *testing.T) {
	m := newManager(t, 10*mib)
	attach(t, m, request("good", Host, ofSize(6*mib))).Release()
	cut := ofSize(8 * mib)["w.safetensors"]
	cut.Size--
	failing := synth.Safetensors([]synth.Tensor{{Name: "a", Shape: []int64{mib}}, {Name: "b", Shape: []int64{8}}}, failingSeed)
	for want, files := range map[string]synth.Model{
		"needs 11 MiB on cpu, whose budget is 10 MiB": ofSize(11 * mib),
		`w.safetensors: tensor "t" ends at byte`:      {"w.safetensors": cut},
		"overlaps": {
			"w.safetensors": raw(`{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},"b":{"dtype":"U8","shape":[4],"data_offsets":[2,6]}}`, 6),
		},
		`unknown dtype "F5"`:        {"w.safetensors": raw(`{"a":{"dtype":"F5","shape":[8],"data_offsets":[0,5]}}`, 5)},
		"appears twice":             {"a.safetensors": odd["w.safetensors"], "b.safetensors": odd["w.safetensors"]},
		"only safetensors and GGUF": {"w.bin": synth.Noise(9, 1)},
		"the source is down":        {"w.safetensors": failing},
	} {
		_, err := m.Attach(t.Context(), request("bad", Host, files))
		expectError(t, err, want)
		if where(m) != "good@cpu" {
			t.Errorf("%s left %s", want, where(m))
		}
	}
}

func TestIdleModelsGoByPriorityThenAge(t *testing.T) {
	m := newManager(t, 4*mib)
	load := func(name string, priority int) *Lease {
		req := request(name, Host, ofSize(mib))
		req.Priority = &priority
		return attach(t, m, req)
	}
	defer load("leased", -9).Release()
	for i, name := range []string{"dear", "old", "young", "new", "newer"} {
		load(name, max(0, 1-i)).Release()
	}
	if got := where(m); got != "dear@cpu leased@cpu new@cpu newer@cpu" {
		t.Errorf("got %s", got)
	}
	_, err := m.Unload("", func(Resident) bool { return true })
	expectError(t, err, "in use")
}

func TestAttachesAtOnceShareOneLoad(t *testing.T) {
	m, req, before := newManager(t, 20*mib), request("m", Host, ofSize(16*mib)), opens.Load()
	var clients errgroup.Group
	for range 8 {
		clients.Go(func() error {
			lease, err := m.Attach(t.Context(), req)
			if err == nil {
				lease.Release()
			}
			return err
		})
	}
	if err := clients.Wait(); err != nil || opens.Load() != before+1 {
		t.Errorf("%d loads: %v", opens.Load()-before, err)
	}
}

func TestPublish(t *testing.T) {
	m, req := newManager(t, mib), request("m", Host, nil)
	req.Variant = "int8"
	publish := func() (*Lease, error) { return m.Publish(req, []Tensor{{Name: "t", DType: "I8", Shape: []int64{2}}}) }
	abandoned, _ := publish()
	abandoned.Release()
	_, err := m.Attach(t.Context(), req)
	expectError(t, err, "nothing is published")

	lease, _ := publish()
	_, _ = lease.File.WriteAt([]byte("hi"), 0)
	if err := lease.Commit(); err != nil {
		t.Fatal(err)
	}
	lease.Release()
	_, err = publish()
	expectError(t, err, "already published")
	lease = attach(t, m, req)
	defer lease.Release()
	_, writeErr := lease.File.WriteAt([]byte("x"), 0)
	_, mapErr := unix.Mmap(int(lease.File.Fd()), 0, 1, unix.PROT_WRITE, unix.MAP_SHARED)
	if got := fmt.Sprintf("%s", contents(lease)); got != "map[t:hi]" || writeErr == nil || mapErr == nil || lease.File.Truncate(0) == nil {
		t.Errorf("got %s; a write gave %v, and a shared mapping %v", got, writeErr, mapErr)
	}
}
