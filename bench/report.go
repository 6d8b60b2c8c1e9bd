package bench

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Report is one benchmark's results. As JSON it is also a baseline.
type Report struct {
	Version     string    `json:"version"`
	Time        time.Time `json:"time"`
	Machine     string    `json:"machine"`
	Model       string    `json:"model"`
	Bytes       int64     `json:"bytes"` // Of its weights.
	Shards      int       `json:"shards"`
	Setup       *Setup    `json:"setup,omitempty"` // Absent for a running mount.
	RestSeconds float64   `json:"rest_seconds"`    // Before each cold run.
	Limits      Limits    `json:"limits"`
	Subjects    []Subject `json:"subjects"`
	Results     []*Result `json:"results"`
	Notes       []string  `json:"notes,omitempty"`

	progress io.Writer
}

// Limits are the measured times to move the model, with no tool in the way.
type Limits struct {
	WireSeconds float64 `json:"wire_seconds,omitempty"`
	DiskSeconds float64 `json:"disk_seconds,omitempty"` // The fastest read of plain files.
}

// A Subject is a tool and its settings.
type Subject struct {
	Name     string `json:"name"`
	Settings string `json:"settings"`
}

// A Run is one load. Its times count from the moment that the loader is told to go.
type Run struct {
	FirstByteSeconds   float64 `json:"first_byte_seconds,omitempty"`
	FirstTensorSeconds float64 `json:"first_tensor_seconds,omitempty"`
	Seconds            float64 `json:"seconds"`     // To the last byte.
	CPUSeconds         float64 `json:"cpu_seconds"` // The tool's.
	LoaderCPUSeconds   float64 `json:"loader_cpu_seconds"`
	PeakMemoryBytes    int64   `json:"peak_memory_bytes"` // The tool's anonymous memory.
	OriginRequests     int64   `json:"origin_requests"`
	OriginBytes        int64   `json:"origin_bytes"`

	MachineCPUSeconds float64 `json:"machine_cpu_seconds"`      // Of every process and the kernel, an embedded origin too.
	PageCacheBytes    int64   `json:"page_cache_bytes"`         // The most that the machine's page cache grew by.
	ImportSeconds     float64 `json:"import_seconds,omitempty"` // The real loader's, which are part of Seconds.
}

// A Spread sums up one figure over the runs.
type Spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

func summarise(values []float64) Spread {
	n := len(values)
	if n == 0 {
		return Spread{}
	}
	slices.Sort(values)
	return Spread{(values[(n-1)/2] + values[n/2]) / 2, values[0], values[n-1]}
}

// A Result is one tool reading in one pattern from one state. Figures without a
// Spread are medians, but for the memory and the page cache, which are the highest.
type Result struct {
	Subject string `json:"subject"`
	Pattern string `json:"pattern"`
	State   string `json:"state"`
	Error   string `json:"error,omitempty"` // If set, there are no figures.

	Seconds            Spread  `json:"seconds"`
	FirstByteSeconds   Spread  `json:"first_byte_seconds"`
	FirstTensorSeconds Spread  `json:"first_tensor_seconds"`
	BytesPerSecond     float64 `json:"bytes_per_second"`
	Ratio              float64 `json:"ratio,omitempty"` // Its time over the wire's when cold, else over a plain file's.
	CPUSecondsPerGiB   float64 `json:"cpu_seconds_per_gib"`
	PeakMemoryBytes    int64   `json:"peak_memory_bytes"`
	OriginRequests     int64   `json:"origin_requests"`
	OriginBytes        int64   `json:"origin_bytes"`
	Checked            bool    `json:"checked"` // Every run's bytes were right.
	Runs               []Run   `json:"runs"`

	MachineCPUSecondsPerGiB float64 `json:"machine_cpu_seconds_per_gib"`
	PageCacheCopies         float64 `json:"page_cache_copies"` // The page cache's growth over the model's size.
	ImportSeconds           float64 `json:"import_seconds,omitempty"`

	samples []*sample
}

func newReport(opts Options, model string, w workload) *Report {
	return &Report{
		Version: opts.Version, Time: time.Now().UTC().Truncate(time.Second), Machine: describeMachine(),
		Model: model, Bytes: w.bytes(), Shards: len(w.shards), RestSeconds: opts.Rest.Seconds(), progress: opts.Progress,
	}
}

func describeMachine() string {
	var uname unix.Utsname
	var system unix.Sysinfo_t
	_, _ = unix.Uname(&uname), unix.Sysinfo(&system) // They fail only for a bad pointer.
	info, _ := os.ReadFile("/proc/cpuinfo")
	_, cpu, _ := strings.Cut(string(info), "model name")
	cpu, _, _ = strings.Cut(strings.TrimLeft(cpu, "\t :"), "\n")
	release, _, _ := strings.Cut(unix.ByteSliceToString(uname.Release[:]), "-")
	return fmt.Sprintf("%d cores of %s, %.0f GiB, Linux %s",
		runtime.NumCPU(), cmp.Or(cpu, runtime.GOARCH), float64(system.Totalram)*float64(system.Unit)/(1<<30), release)
}

func (r *Report) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

func (r *Report) find(subject, pattern, state string) *Result {
	for _, result := range r.Results {
		if result.Subject == subject && result.Pattern == pattern && result.State == state {
			return result
		}
	}
	return nil
}

// failed spares a tool that has timed out from doing so in every run.
func (r *Report) failed(subject, pattern, state string) bool {
	result := r.find(subject, pattern, state)
	return result != nil && result.Error != ""
}

func (r *Report) record(subject, pattern, state string, s *sample, err error) {
	result := r.find(subject, pattern, state)
	if result == nil {
		result = &Result{Subject: subject, Pattern: pattern, State: state, Runs: []Run{}}
		r.Results = append(r.Results, result)
	}
	if err != nil {
		result.Error = err.Error()
		fmt.Fprintf(r.progress, "%-10s %-15s %-10s failed: %v\n", state, pattern, subject, err)
		return
	}
	result.samples = append(result.samples, s)
	fmt.Fprintf(r.progress, "%-10s %-15s %-10s %6.2f s\n", state, pattern, subject, s.Seconds)
}

// finish checks every run against the model's true checksum, and sums them up.
func (r *Report) finish(reference uint64) {
	for _, result := range r.Results {
		for _, s := range result.samples {
			if err := s.check(reference); err != nil {
				result.Error = err.Error()
			}
		}
		if result.Error == "" {
			result.summarise(r.Bytes)
		}
	}
	for _, result := range r.Results {
		limit := r.Limits.WireSeconds
		if result.State != Cold {
			limit = cmp.Or(r.find(localName, result.Pattern, result.State), &Result{}).Seconds.Median
		}
		if took := result.Seconds.Median; result.Subject == localName && result.State == Disk && took > 0 {
			r.Limits.DiskSeconds = min(took, cmp.Or(r.Limits.DiskSeconds, took)) // On some virtual disks O_DIRECT is not the fastest.
		}
		if limit > 0 {
			result.Ratio = result.Seconds.Median / limit
		}
	}
	subject := func(result *Result) int {
		return slices.IndexFunc(r.Subjects, func(s Subject) bool { return s.Name == result.Subject })
	}
	slices.SortFunc(r.Results, func(a, b *Result) int {
		return cmp.Or(slices.Index(States(), a.State)-slices.Index(States(), b.State),
			slices.Index(Patterns(), a.Pattern)-slices.Index(Patterns(), b.Pattern), subject(a)-subject(b))
	})
}

func (r *Result) summarise(bytes int64) {
	for _, s := range r.samples {
		r.Runs = append(r.Runs, s.Run)
		r.PeakMemoryBytes, r.Checked = max(r.PeakMemoryBytes, s.PeakMemoryBytes), s.passes > 0 || s.compared
	}
	over := func(figure func(Run) float64) Spread {
		values := make([]float64, len(r.Runs))
		for i, run := range r.Runs {
			values[i] = figure(run)
		}
		return summarise(values)
	}
	r.Seconds = over(func(run Run) float64 { return run.Seconds })
	r.FirstByteSeconds = over(func(run Run) float64 { return run.FirstByteSeconds })
	r.FirstTensorSeconds = over(func(run Run) float64 { return run.FirstTensorSeconds })
	r.BytesPerSecond = float64(bytes) / r.Seconds.Median
	r.CPUSecondsPerGiB = over(func(run Run) float64 { return run.CPUSeconds }).Median / float64(bytes) * (1 << 30)
	r.MachineCPUSecondsPerGiB = over(func(run Run) float64 { return run.MachineCPUSeconds }).Median / float64(bytes) * (1 << 30)
	r.PageCacheCopies = over(func(run Run) float64 { return float64(run.PageCacheBytes) }).Max / float64(bytes)
	r.ImportSeconds = over(func(run Run) float64 { return run.ImportSeconds }).Median
	r.OriginRequests = int64(over(func(run Run) float64 { return float64(run.OriginRequests) }).Median)
	r.OriginBytes = int64(over(func(run Run) float64 { return float64(run.OriginBytes) }).Median)
}

// Err reports Stoke's own failed runs. A peer's failure is only a result.
func (r *Report) Err() error {
	for _, result := range r.Results {
		if result.Subject == stokeName && result.Error != "" {
			return errors.New("the " + result.State + " " + result.Pattern + " load failed: " + result.Error)
		}
	}
	return nil
}
