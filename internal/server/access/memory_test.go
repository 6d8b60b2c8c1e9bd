package access

import (
	"strings"
	"testing"
	"testing/synctest"
)

func TestOneCallerCannotTakeAWholePool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool("100 things", 100)
		var greedy, other, third shares
		take := func(caller *shares, cost int64) (*admission, error) {
			a := &admission{shares: caller}
			return a, a.take(t.Context(), p, cost)
		}
		first, err := take(&greedy, 1000)
		if err != nil || first.take(t.Context(), p, 1) != nil {
			t.Fatalf("a request that needs more than its share is refused: %v", err)
		}
		waited := make(chan error)
		go func() {
			_, err := take(&greedy, 50)
			waited <- err
		}()
		synctest.Wait()
		if _, err := take(&other, 25); err != nil {
			t.Errorf("another caller got %v", err)
		}
		if err := <-waited; err == nil || !strings.Contains(err.Error(), "100 things, of which one caller") {
			t.Errorf("past its share, a caller got %v", err)
		}
		if _, err := take(&third, 60); err == nil || !strings.Contains(err.Error(), "100 things;") {
			t.Errorf("past the pool, a caller got %v", err)
		}
		first.release()
		if _, err := take(&third, 75); err != nil {
			t.Errorf("after a release, a caller got %v", err)
		}
	})
}

// A pull keeps its list of files for minutes, and a large publish asks for more than a share.
func TestALargeRequestFitsBesideItsCallersSmallOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		work := new(pools).ready().work
		var caller, other shares
		take := func(from *shares, cost int64) error { return (&admission{shares: from}).take(t.Context(), work, cost) }
		for _, cost := range []int64{200 * 128, 3 * workBytes, 256 << 10} {
			if err := take(&caller, cost); err != nil {
				t.Errorf("a request for %d bytes got %v", cost, err)
			}
		}
		if take(&other, 3*workBytes) == nil {
			t.Error("two of the largest requests run at once")
		}
	})
}
