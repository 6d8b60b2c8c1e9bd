package service

import (
	"fmt"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
)

// experts gives the names of a mixture of 128 experts in 94 layers.
func experts(width int64) (tensors []api.Tensor) {
	for layer := range 94 {
		for expert := range 128 {
			for _, part := range []string{"gate", "up", "down"} {
				name := fmt.Sprintf("model.layers.%d.mlp.experts.%d.%s_proj.weight", layer, expert, part)
				tensors = append(tensors, api.Tensor{Name: name, DType: "BF16", Shape: []int64{0, width}})
			}
		}
	}
	return append(tensors, api.Tensor{Name: "lm_head.weight", DType: "BF16", Shape: []int64{1}})
}

func TestRanksThatPublishEqualTablesShareOne(t *testing.T) {
	s := newService(t)
	publish := func(variant string, width int64) (*Lease, error) {
		req := api.ResidentRequest{Model: "a/m", Device: gpuload.Host, Variant: variant, Tensors: experts(width)}
		lease, err := s.Publish(t.Context(), operator, req)
		if err == nil {
			t.Cleanup(lease.Release)
		}
		return lease, err
	}
	first, err := publish("tp8-0", 1)
	check(t, err)
	for rank := 1; rank < 8; rank++ {
		lease, err := publish(fmt.Sprint("tp8-", rank), 1)
		check(t, err)
		if &lease.arena.Tensors[0] != &first.arena.Tensors[0] {
			t.Errorf("rank %d has a table of its own", rank)
		}
	}

	for width := int64(2); width <= 4; width++ {
		lease, err := publish(fmt.Sprint("width-", width), width)
		check(t, err)
		if got := lease.arena.Tensors[0].Shape[1]; got != width {
			t.Errorf("a table of width %d has %d", width, got)
		}
	}
	_, err = publish("width-5", 5)
	refused(t, err, Busy, "limit of 40 MiB")
}
