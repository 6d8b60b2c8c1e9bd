package fleetsim

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	"stoke.dev/stoke/internal/util/units"
)

// A Request asks for one replica.
type Request struct {
	At, Runs time.Duration // From the trace's start; and for how long once it is ready.
	Model    string
	Bytes    int64
}

// Generate makes a trace in which a few of the models get most requests, and
// requests come in bursts, as scale-ups do. It keeps about load of the GPUs busy.
func Generate(requests, models, gpus int, load float64, seed uint64) []Request {
	const meanRun, meanBurst = 15 * time.Minute, 3
	rng := rand.New(rand.NewPCG(seed, 0))
	sizes := make([]int64, models)
	for i := range sizes { // Billions of parameters, at two bytes each.
		sizes[i] = 2e9 * []int64{1, 3, 7, 8, 8, 13, 14, 32}[rng.IntN(8)]
	}
	popularity := rand.NewZipf(rng, 1.2, 2, uint64(models-1))
	gap := float64(meanRun) * meanBurst / (load * float64(gpus))
	var trace []Request
	for at := time.Duration(0); len(trace) < requests; at += time.Duration(rng.ExpFloat64() * gap) {
		m := popularity.Uint64()
		for more := true; more && len(trace) < requests; more = rng.IntN(meanBurst) > 0 {
			trace = append(trace, Request{at, time.Duration(rng.ExpFloat64() * float64(meanRun)), fmt.Sprint("model-", m), sizes[m]})
		}
	}
	return trace
}

const maxRequests = 1_000_000

var columns = []string{"time", "model", "size", "duration"}

// ReadCSV reads a trace with the columns time, model, size and duration, and
// perhaps replicas, in any order. It takes what spreadsheets write.
func ReadCSV(text []byte) ([]Request, error) {
	in, at, err := findHeader(decode(text))
	if err != nil {
		return nil, err
	}
	var trace []Request
	var times clock
	sizes := map[string]int64{}
	for {
		record, err := in.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		cell := func(name string) string {
			if i, ok := at[name]; ok && i < len(record) {
				return strings.TrimSpace(record[i])
			}
			return ""
		}
		// A comment needs its space, since a spreadsheet's #REF! is a row gone wrong.
		if strings.TrimSpace(strings.Join(record, "")) == "" || strings.HasPrefix(record[0], "# ") {
			continue
		}
		r, replicas, err := parseRow(cell, &times)
		if err == nil && in.Comma == ';' {
			err = checkPoints(cell)
		}
		if size, seen := sizes[r.Model]; err == nil && seen && size != r.Bytes {
			err = fmt.Errorf("%s had the size %d before; give each model one size", r.Model, size)
		} else if err == nil && len(trace)+replicas > maxRequests {
			err = fmt.Errorf("the trace has over %d replicas; cut it shorter", maxRequests)
		}
		if line, _ := in.FieldPos(0); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		sizes[r.Model], trace = r.Bytes, append(trace, slices.Repeat([]Request{r}, replicas)...)
	}
	if len(trace) == 0 {
		return nil, errors.New("it has no requests under its header")
	}
	if err := times.checkUnit(); err != nil {
		return nil, err
	}
	slices.SortStableFunc(trace, func(a, b Request) int { return cmp.Compare(a.At, b.At) })
	for i := len(trace) - 1; i >= 0; i-- {
		trace[i].At -= trace[0].At
	}
	return trace, nil
}

// decode gives UTF-8 with plain line ends.
func decode(text []byte) string {
	if little := bytes.HasPrefix(text, []byte{0xff, 0xfe}); little || bytes.HasPrefix(text, []byte{0xfe, 0xff}) {
		wide := make([]uint16, len(text)/2)
		for i := range wide {
			wide[i] = uint16(text[2*i])<<8 | uint16(text[2*i+1])
			if little {
				wide[i] = wide[i]<<8 | wide[i]>>8
			}
		}
		text = []byte(string(utf16.Decode(wide)))
	}
	return strings.NewReplacer("\uFEFF", "", "\r\n", "\n", "\r", "\n", "\x1a", "").Replace(string(text))
}

// findHeader finds the separator by which one of the first lines is the header.
func findHeader(text string) (*csv.Reader, map[string]int, error) {
	for _, separator := range ",;\t|" {
		in := csv.NewReader(strings.NewReader(text))
		in.Comma, in.FieldsPerRecord, in.TrimLeadingSpace = separator, -1, separator != '\t'
		for range 20 {
			record, _ := in.Read() // What is not the header is a title, however it is written.
			at := map[string]int{}
			for i, name := range record {
				at[strings.ToLower(strings.TrimSpace(name))] = i
			}
			if !slices.ContainsFunc(columns, func(name string) bool { _, ok := at[name]; return !ok }) {
				return in, at, nil
			}
		}
	}
	return nil, nil, errors.New("it has no header line with time, model, size and duration")
}

func parseRow(cell func(string) string, times *clock) (r Request, replicas int, err error) {
	r.Model = cell("model")
	if r.Model == "" {
		return r, 0, errors.New("the model is empty")
	}
	r.At, err = times.read(cell("time"))
	if err != nil {
		return r, 0, err
	}
	r.Bytes, err = units.ParseSize(cell("size"))
	if err != nil {
		return r, 0, err
	} else if r.Bytes < units.MiB {
		return r, 0, fmt.Errorf("the size %q is under 1MiB; a number alone means bytes, so write it like 16GB", cell("size"))
	}
	r.Runs, err = seconds(cell("duration"))
	if err != nil {
		return r, 0, err
	}
	count, err := strconv.ParseFloat(cmp.Or(cell("replicas"), "1"), 64)
	if err != nil || count != math.Trunc(count) || count < 0 || count > maxRequests {
		return r, 0, fmt.Errorf("replicas %q is not a whole number", cell("replicas"))
	}
	return r, int(count), nil
}

var withThousands = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)

// checkPoints is for a file with semicolons, which comes from where a point may mark thousands.
func checkPoints(cell func(string) string) error {
	for _, column := range []string{"duration", "replicas"} {
		if text := cell(column); withThousands.MatchString(text) {
			return fmt.Errorf("the point in the %s %q may mark thousands; leave it out, or write a unit after a fraction", column, text)
		}
	}
	return nil
}

// seconds reads a duration, in which a bare number is seconds.
func seconds(text string) (time.Duration, error) {
	if n, err := strconv.ParseFloat(text, 64); err == nil && n >= 0 && n < maxSeconds {
		return time.Duration(n * float64(time.Second)), nil
	}
	return units.ParseDuration(text)
}
