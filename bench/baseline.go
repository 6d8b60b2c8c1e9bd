package bench

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
)

// ReadReport reads a report that was saved as JSON.
func ReadReport(path string) (*Report, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r := &Report{}
	err = json.Unmarshal(bytes.TrimPrefix(text, []byte("\uFEFF")), r)
	if err != nil || len(r.Results) == 0 || slices.Contains(r.Results, nil) {
		return nil, fmt.Errorf("%s is not a benchmark's report; save one with `stoke bench --json`", path)
	}
	return r, nil
}

// timerNoise is a change too small to call a regression, whatever its share.
const timerNoise = 0.02

// Regressions fails if Stoke is slower than in old, to the first tensor or the last
// byte, by more than the tolerance, a fraction. Noise must not fail a build, so
// even its best run has to be slower than old's median.
func (r *Report) Regressions(old *Report, tolerance float64) error {
	was, _ := json.Marshal(old.Setup)
	is, _ := json.Marshal(r.Setup)
	if old.Bytes != r.Bytes || old.Shards != r.Shards || !bytes.Equal(was, is) {
		return errors.New("the baseline is of another model or origin; measure with the same flags, or save a new one")
	}
	var slower []string
	compared := 0
	for _, now := range r.Results {
		before := old.find(now.Subject, now.Pattern, now.State)
		if now.Subject != stokeName || before == nil || before.Error != "" {
			continue
		}
		compared++
		for _, f := range []struct {
			name    string
			was, is Spread
		}{{"last byte", before.Seconds, now.Seconds}, {"first tensor", before.FirstTensorSeconds, now.FirstTensorSeconds}} {
			if f.is.Median > f.was.Median*(1+tolerance)+timerNoise && f.is.Min > f.was.Median {
				slower = append(slower, fmt.Sprintf("%s %s, %s: %.2f s, from %.2f s", now.State, now.Pattern, f.name, f.is.Median, f.was.Median))
			}
		}
	}
	if compared == 0 {
		return errors.New("the baseline has none of these patterns and states; measure with the same flags")
	} else if len(slower) > 0 {
		return errors.New("slower than the baseline: " + strings.Join(slower, "; "))
	}
	return nil
}
