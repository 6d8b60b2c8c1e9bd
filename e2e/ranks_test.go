package e2e

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

// bytesReadByDaemon counts what the daemon has asked of the kernel, whether or not the page cache had it.
func (n *node) bytesReadByDaemon() (count int64) {
	n.t.Helper()
	counters, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", n.process.PID()))
	if err != nil {
		lacks(n.t, "this kernel does not count a process's reads: %v", err)
	}
	_, err = fmt.Sscanf(string(counters), "rchar: %d", &count)
	check(n.t, err)
	return count
}

func TestEightRanksReadTheCacheOnce(t *testing.T) {
	t.Parallel()
	const ranks, rows, rowBytes = 8, 4096, 8192
	// The tensor is cut within its rows, so a rank on its own would read all of it.
	file := synth.Safetensors([]synth.Tensor{{Name: "o_proj.weight", Shape: []int64{rows, rowBytes / 2}}}, 1)
	origin := newOrigin(t)
	origin.Put("m/w.safetensors", file)
	n := newNode(t, origin.URL, "--no-mount")
	n.env = append(n.env, fakeCUDA(t))
	n.start().run("pull", "m")
	n.quiet()

	before := n.bytesReadByDaemon()
	var got [ranks][]byte
	var attaches errgroup.Group
	for rank := range ranks {
		attaches.Go(func() error {
			device := []string{"cpu", "cuda:0", "cuda:1"}[rank%3]
			a, err := n.Attach(t.Context(), api.ResidentRequest{Model: "m", Device: device, Rank: rank, Ranks: ranks})
			if err != nil {
				return err
			}
			defer a.Close()
			got[rank], err = io.ReadAll(io.NewSectionReader(a.File, a.Tensors[0].Offset, a.Tensors[0].Bytes))
			return err
		})
	}
	check(t, attaches.Wait())
	read := n.bytesReadByDaemon() - before
	t.Logf("the daemon read %d bytes for a file of %d", read, file.Size)
	if read > file.Size*5/2 { // On a busy machine, a rank can be late enough for a second round.
		t.Error("the ranks did not share their reads")
	}

	tensor, err := io.ReadAll(io.NewSectionReader(file, int64(len(file.Head)), rows*rowBytes))
	check(t, err)
	const run = rowBytes / ranks
	for rank := range ranks {
		var want []byte
		for row := range slices.Chunk(tensor, rowBytes) {
			want = append(want, row[rank*run:][:run]...)
		}
		if !bytes.Equal(got[rank], want) {
			t.Errorf("rank %d has wrong bytes", rank)
		}
	}
}
