package choice

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"stoke.dev/stoke/api"
)

func TestCopiesAgreeWhateverOrderTheyLearnIn(t *testing.T) {
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var all []api.Choice
		for range 20 {
			all = append(all, api.Choice{Model: fmt.Sprint(rng.IntN(4)), Revision: []string{"", "a", "b"}[rng.IntN(3)], At: rng.Int64N(6)})
		}
		one, other := Set{}, Set{}
		one.Merge(all)
		for _, i := range rng.Perm(len(all)) {
			other.Merge(all[i : i+1])
		}
		if Digest(one.List()) != Digest(other.List()) || len(one.Merge(other.List())) > 0 {
			t.Fatalf("seed %d: one has %v, and the other %v", seed, one, other)
		}
		if i := slices.IndexFunc(all, func(c api.Choice) bool { return c.At > one[c.Model].At }); i >= 0 {
			t.Fatalf("seed %d: %v lost to an earlier choice", seed, all[i])
		}
	}
}

func TestOnlyLiftedChoicesAreForgotten(t *testing.T) {
	all := []api.Choice{{Model: "held", Revision: "r"}}
	for i := range 2 * maxLifted {
		all = append(all, api.Choice{Model: fmt.Sprint(i), At: int64(i + 1)})
	}
	s := Set{}
	s.Merge(all)
	if len(s) != maxLifted+1 || s.Held() != 1 || s[fmt.Sprint(maxLifted)].At == 0 {
		t.Errorf("it has %d choices, and %d are held", len(s), s.Held())
	}
}
