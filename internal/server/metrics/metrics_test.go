package metrics

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
)

func TestNode(t *testing.T) {
	w := httptest.NewRecorder()
	NewNode().Handler(func() api.Status {
		return api.Status{
			GPUs:      []api.GPU{{UUID: "a", TotalBytes: 80, FreeBytes: new(int64(30))}, {UUID: "unknown"}},
			Residents: []api.Resident{{Model: "secret", Device: "a", Bytes: 20, Leases: 1}, {Device: "a", Bytes: 5}},
		}
	}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line, want := range map[string]bool{
		`stoke_gpu_memory_free_bytes{device="a"} 30`: true,
		`stoke_resident_bytes{device="a"} 25`:        true,
		`stoke_resident_leases{device="cpu"} 0`:      true,
		`device="unknown"`:                           false,
		"secret":                                     false,
	} {
		if strings.Contains(w.Body.String(), line) != want {
			t.Errorf("%s should be there: %v\n%s", line, want, w.Body)
		}
	}
}
