package hints

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/placement"
)

func TestOrdersGiveBackTheirRoom(t *testing.T) {
	for name, free := range map[string]func(s *Service, node string){
		"acknowledged": func(s *Service, node string) { _, _ = s.applyReport(&api.Report{Node: node, LastOrder: s.lastOrder}) },
		"left":         func(s *Service, node string) { _, _ = s.applyReport(&api.Report{Node: node, Leaving: true}) },
		"silent":       func(*Service, string) { time.Sleep(placement.Silence + placement.Heartbeat) },
	} {
		synctest.Test(t, func(t *testing.T) {
			const nodes = 200
			s := New(t.Context())
			for i := range nodes {
				if _, err := s.applyReport(&api.Report{Node: fmt.Sprint(i), Models: []api.Holding{}}); err != nil {
					t.Fatal(err)
				}
			}
			var err error
			for range maxOrders {
				_, err = s.Prewarm(api.PrewarmRequest{Model: strings.Repeat("m", 1000), Count: nodes})
			}
			waiting := func() int {
				s.mu.RLock()
				defer s.mu.RUnlock()
				return s.orderBytes
			}
			if !errors.Is(err, errOrdersFull) || waiting() > maxOrderBytes {
				t.Errorf("%s: got %v at %d bytes", name, err, waiting())
			}
			for i := range nodes {
				free(s, fmt.Sprint(i))
			}
			if waiting() != 0 {
				t.Errorf("%s: %d bytes are left", name, waiting())
			}
		})
	}
}
