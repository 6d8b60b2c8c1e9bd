package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// A reader is another process that maps files. A page fault stops Go's collector,
// and with it the test's own origin, so the test may not map a file itself.
type reader struct {
	t       testing.TB
	process *child.Process
	in      io.Writer
	out     *bufio.Scanner
}

const readerEnv = "E2E_READER"

func newReader(t testing.TB) *reader {
	t.Helper()
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), readerEnv+"=1")
	return startReader(t, cmd)
}

func startReader(t testing.TB, cmd *exec.Cmd) *reader {
	t.Helper()
	in, err := cmd.StdinPipe()
	check(t, err)
	out, err := cmd.StdoutPipe()
	check(t, err)
	process, err := child.Start(cmd)
	check(t, err)
	t.Cleanup(process.Kill)
	return &reader{t, process, in, bufio.NewScanner(out)}
}

func (r *reader) send(args ...any) { fmt.Fprintln(r.in, args...) }

func (r *reader) answer() string {
	r.out.Scan()
	return r.out.Text()
}

func (r *reader) do(args ...any) {
	r.t.Helper()
	r.send(args...)
	if r.answer() != "ok" {
		r.t.Fatalf("%v: %s%s", args, r.out.Text(), r.process.Log())
	}
}

// mapFile maps a file shared, and closes its descriptor, as loaders do.
func mapFile(t *testing.T, path string) *reader {
	t.Helper()
	r := newReader(t)
	r.do("map", path)
	return r
}

// touch reads a span of the mapping, and gives "ok", "SIGBUS" or "wrong bytes".
func (r *reader) touch(want synth.Content, off, n int64) string {
	r.send("sum", off, n)
	hash := xxhash.New()
	for piece := range want.Pieces(off, n) {
		_, _ = hash.Write(piece)
	}
	switch got := r.answer(); got {
	case fmt.Sprint(hash.Sum64()):
		return "ok"
	case "SIGBUS":
		return got
	default:
		return "wrong bytes: " + got + r.process.Log()
	}
}

func (r *reader) mustTouch(want synth.Content, off, n int64) {
	r.t.Helper()
	if got := r.touch(want, off, n); got != "ok" {
		r.t.Fatalf("touch %d bytes at %d: %s", n, off, got)
	}
}

// runReader is the other process: one command a line, and one answer.
func runReader() {
	var path string
	var mapping []byte
	var enough atomic.Bool
	result := make(chan string)
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		var answer any = "ok"
		var err error
		switch verb, arg, _ := strings.Cut(in.Text(), " "); verb {
		case "map":
			path = arg
			mapping, err = mapShared(path)
		case "random": // As llama.cpp's NUMA mode does. The kernel then reads a page at a time.
			err = unix.Madvise(mapping, unix.MADV_RANDOM)
		case "unmap":
			err = unix.Munmap(mapping)
		case "sum":
			var off, n int
			_, _ = fmt.Sscan(arg, &off, &n)
			answer = sumOrFault(mapping[off : off+n])
		case "tensors": // Eight threads take the tensors in turn, in name order.
			err = touchTensors(path, mapping)
		case "direct": // A read that the kernel will not abandon until it is answered.
			err = readDirect(arg)
		case "churn": // Until "result".
			go func() { result <- churn(arg, &enough) }()
		case "result":
			enough.Store(true)
			answer = <-result
		case "timer": // A signal every millisecond, to every thread.
			go signalThreads()
		}
		if err != nil {
			answer = err
		}
		fmt.Println(answer)
	}
}

// churn reads DIR/N/w, which is the noise of seed N, for one N after another.
func churn(args string, enough *atomic.Bool) string {
	var way, dir string
	var size int64
	var count, first, files int
	_, _ = fmt.Sscan(args, &way, &dir, &size, &count, &first)
	for ; files == 0 || !enough.Load(); files++ {
		i := (first + files) % count
		path, want := fmt.Sprintf("%s/%d/w", dir, i), synth.Noise(size, uint64(i))
		var err error
		if way == "read" {
			err = compareFile(path, want)
		} else {
			err = compareMapped(path, want, way == "random")
		}
		if err != nil {
			return fmt.Sprint(path, ": ", err)
		}
		time.Sleep(50 * time.Millisecond) // Or the warm readers would take all of the CPU.
	}
	return fmt.Sprintf("read %d files", files)
}

func compareMapped(path string, want synth.Content, random bool) error {
	mapping, err := mapShared(path)
	if err == nil && random {
		err = unix.Madvise(mapping, unix.MADV_RANDOM)
	}
	if err != nil {
		return err
	}
	if !want.Matches(mapping, 0) { // SIGBUS ends the process.
		return errWrongBytes
	}
	return unix.Munmap(mapping)
}

func mapShared(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	size, _ := f.Seek(0, io.SeekEnd)
	return unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ, unix.MAP_SHARED)
}

func sumOrFault(data []byte) (answer any) {
	debug.SetPanicOnFault(true)
	defer func() {
		if recover() != nil {
			answer = "SIGBUS"
		}
	}()
	return xxhash.Sum64(data)
}

func touchTensors(path string, mapping []byte) error {
	h, _, err := weights.ParseFile(path)
	if err != nil {
		return err
	}
	slices.SortFunc(h.Tensors, func(a, b weights.Tensor) int { return model.CompareNatural(a.Name, b.Name) })
	runtime.GOMAXPROCS(9)
	var wg sync.WaitGroup
	for thread := range 8 {
		wg.Go(func() {
			for i := thread; i < len(h.Tensors); i += 8 {
				xxhash.Sum64(mapping[h.Tensors[i].Offset:][:h.Tensors[i].Size])
			}
		})
	}
	wg.Wait()
	return nil
}

func readDirect(path string) error {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	buf, err := unix.Mmap(-1, 0, MiB, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	for n := 1; n > 0 && err == nil; {
		n, err = unix.Read(int(f.Fd()), buf) // Not f.Read, which would hide EINTR.
	}
	return err
}

func signalThreads() {
	for range time.Tick(time.Millisecond) {
		threads, _ := os.ReadDir("/proc/self/task")
		for _, thread := range threads {
			var id int
			_, _ = fmt.Sscan(thread.Name(), &id)
			_ = unix.Tgkill(os.Getpid(), id, unix.SIGALRM)
		}
	}
}
