package loader

import (
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
)

func TestSumDependsOnBytesAndPlaceButNotOnPieces(t *testing.T) {
	data, _ := io.ReadAll(synth.Noise(50_001, 1).Reader())
	want, rng := Sum(1, 0, data), rand.New(rand.NewPCG(1, 1))
	for range 200 {
		var got uint64
		for off := 0; off < len(data); {
			end := min(len(data), off+1+rng.IntN(9000))
			got, off = got+Sum(1, int64(off), data[off:end]), end
		}
		flipped := slices.Clone(data)
		flipped[rng.IntN(len(data))] ^= 1 << rng.IntN(8)
		if got != want || Sum(1, 0, flipped) == want {
			t.Fatal("pieces changed the sum, or a flipped bit did not")
		}
	}
	if swapped := slices.Concat(data[4096:8192], data[:4096], data[8192:]); Sum(1, 0, swapped) == want || Sum(2, 0, data) == want {
		t.Error("misplaced bytes have the same sum")
	}
}
