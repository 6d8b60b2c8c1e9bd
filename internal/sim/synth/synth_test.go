package synth

import (
	"bytes"
	"compress/flate"
	"io"
	"testing"

	"stoke.dev/stoke/internal/engine/weights"
)

func TestModelsAreValidAndOfTheSizeAsked(t *testing.T) {
	for _, spec := range []Spec{{Size: 1 << 20, Shards: 1}, {Size: 2 << 30, Shards: 4}, {Size: 20 << 30, Shards: 5, GGUF: true}} {
		var total int64
		shards := 0
		for name, c := range Llama(spec) {
			if format := weights.FormatOf(name); format != "" {
				h, err := weights.Parse(format, c.Reader(), c.Size)
				if err != nil {
					t.Fatalf("%s: %v", name, err)
				}
				total, shards = total+c.Size-h.DataStart, shards+1
			}
		}
		if total > spec.Size || total < spec.Size*999/1000 || shards != spec.Shards {
			t.Errorf("%+v gave %d bytes in %d shards", spec, total, shards)
		}
	}
}

func TestNoiseHasNoZeroAndDoesNotCompress(t *testing.T) {
	data, _ := io.ReadAll(Noise(4<<20, 1).Reader())
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.BestSpeed)
	_, _ = w.Write(data)
	w.Close()
	if bytes.Contains(data, []byte{0}) || packed.Len() < len(data)*99/100 {
		t.Errorf("%d bytes pack to %d, or one is zero", len(data), packed.Len())
	}
	if !Noise(4<<20, 1).Matches(data[300_000:], 300_000) || Noise(4<<20, 2).Matches(data, 0) || Noise(10, 1).Matches(data[:11], 0) {
		t.Error("Matches is wrong")
	}
}
