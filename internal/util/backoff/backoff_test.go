package backoff

import (
	"testing"
	"time"
)

func TestAPauseDoublesUpToItsLimitAndVaries(t *testing.T) {
	policy := Policy{First: time.Second, Most: 5 * time.Second}
	for failures, longest := range map[int]time.Duration{
		1: time.Second, 2: 2 * time.Second, 3: 4 * time.Second, 4: 5 * time.Second, 1000: 5 * time.Second,
	} {
		seen := map[time.Duration]bool{}
		for range 100 {
			pause := policy.Pause(failures)
			seen[pause] = true
			if pause < longest/2 || pause > longest {
				t.Fatalf("after %d failures the pause is %v", failures, pause)
			}
		}
		if len(seen) < 50 {
			t.Errorf("after %d failures there are only %d different pauses", failures, len(seen))
		}
	}
}
