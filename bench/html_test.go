package bench

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func resultOf(subject, state, pattern string, seconds float64) *Result {
	return &Result{
		Subject: subject, State: state, Pattern: pattern, Seconds: Spread{seconds, seconds, seconds},
		samples: []*sample{{Run: Run{Seconds: seconds}}},
	}
}

// findInPage gives the first group of each match in a report's page.
func findInPage(t *testing.T, r *Report, pattern string) (found []string) {
	t.Helper()
	var page strings.Builder
	if err := r.WriteHTML(&page); err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(page.String(), -1) {
		found = append(found, match[1])
	}
	return found
}

func TestBarsShareAScale(t *testing.T) {
	results := []*Result{
		resultOf("stoke", Cold, "read", 2), resultOf("stoke", Cold, "mmap", 4),
		resultOf("stoke", Disk, "read", 1), resultOf("other", Disk, "read", 2),
	}
	for name, c := range map[string]struct {
		setup *Setup
		want  string
	}{
		"a running mount, on the whole page": {nil, "50 100 25 50"},
		"a comparison, in each state":        {&Setup{}, "50 100 50 100"},
	} {
		widths := findInPage(t, &Report{Bytes: 1, Setup: c.setup, Results: results}, `class="fill" style="width: ([\d.]+)%`)
		if got := strings.Join(widths, " "); got != c.want {
			t.Errorf("%s: the bars are %s wide; want %s", name, got, c.want)
		}
	}
}

func TestTheAxisHasRoomForItsLabel(t *testing.T) {
	const gap, widestLetter = 5, 7 // A digit of DejaVu Sans, at 11px.
	for label, bytes := range map[string]int64{"50.5 MiB": 101 << 19, "1023.5 MiB": 2047 << 19} {
		r := &Report{Bytes: bytes, Results: []*Result{resultOf("stoke", Cold, "read", 2)}}
		margin, err := strconv.Atoi(findInPage(t, r, `viewBox="-(\d+) `)[0])
		labels := findInPage(t, r, `text-anchor="end">([^<]+)<`)
		if err != nil || !slices.Contains(labels, label) || margin < gap+widestLetter*len(label) {
			t.Errorf("the labels %q have a margin of %d: %v", labels, margin, err)
		}
	}
}
