package service

import (
	"testing"

	"stoke.dev/stoke/gpuload"
)

func TestOnlyWhatAnAttachWouldGetStaysOnTheGPU(t *testing.T) {
	request := gpuload.Request{Tenant: "a", Checkpoint: gpuload.Checkpoint{Revision: "new", Content: "weights"}}
	for _, c := range []struct {
		tenant, revision, content string
		stays                     bool
	}{
		{"a", "new", "weights", true},
		{"a", "new", "", true},        // A published variant.
		{"a", "old", "weights", true}, // Only another file has changed.
		{"a", "old", "others", false},
		{"a", "old", "", false},
		{"b", "new", "weights", false},
	} {
		r := gpuload.Resident{Key: gpuload.Key{Tenant: c.tenant, Revision: c.revision}, Content: c.content}
		if isFor(request, r) != c.stays {
			t.Errorf("%+v gave %v", c, !c.stays)
		}
	}
}
