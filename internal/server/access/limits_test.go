package access

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestEachCallerHasItsOwnRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l limits
		admitted := func(name string) (n int) {
			for {
				_, done, err := l.enter(name, maxUnderWay, false)
				if err != nil {
					return n
				}
				done()
				n++
			}
		}
		first, other := admitted("a"), admitted("b")
		time.Sleep(time.Second)
		if again := admitted("a"); first != burst || other != burst || again != perSecond {
			t.Errorf("admitted %d, %d and %d", first, other, again)
		}
	})
}
