package origin

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestARequestEndsWhileItsCredentialsAreLookedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		opens := 0
		session := Session[int]{Open: func() (*int, error) {
			opens++
			time.Sleep(time.Minute)
			return new(int), nil
		}}
		request := func(*int) error { return nil }
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := session.Do(ctx, request); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("an impatient request gave %v", err)
		}
		if err := session.Do(t.Context(), request); err != nil || opens != 1 {
			t.Errorf("a patient one gave %v, after %d opens", err, opens)
		}
	})
}
