package catalog

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
)

func TestAnOutageIsTheCauseThoughTheLastTryIsCutShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outage := &origin.Error{Cause: "maintenance", Busy: true, Outage: true, After: 5 * time.Second}
		err := new(Catalog).retry(t.Context(), 30*time.Second, func(error) {}, func(ctx context.Context, _ func()) error {
			select {
			case <-time.After(4 * time.Second):
				return outage
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		})
		if !errors.Is(err, outage) {
			t.Errorf("got %v", err)
		}
	})
}
