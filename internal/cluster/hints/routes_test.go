package hints

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/placement"
)

// No report that is accepted can break an answer for everyone else.
func FuzzReport(f *testing.F) {
	f.Add(`{"node": "a", "peer_url": "http://:7", "room_bytes": 99, "speeds": {"network": 1e9}, "digest": "d",
		"models": [{"model": "m", "revision": "` + strings.Repeat("a", 40) + `", "tier": "partial", "total_bytes": 9, "cached_bytes": 3}],
		"gpus": [{"uuid": "u", "kind": "shared", "slots": 2, "total_bytes": 9, "free_bytes": 9, "processes": 0}]}`)
	f.Add(`{"node": "a", "leaving": true}`)
	f.Fuzz(func(t *testing.T, body string) {
		var r api.Report
		if json.Unmarshal([]byte(body), &r) != nil || checkReport(&r, "127.0.0.1:1") != nil {
			return
		}
		fleet, now := placement.NewFleet(), time.Now()
		fleet.Apply(r, now)
		fleet.Apply(r, now)
		answers := []any{
			fleet.Locality("m", 0, now), fleet.Place(api.PlaceRequest{Model: "m", Replicas: 3, GPUMemoryBytes: 1}, now),
			fleet.Overview("", "", 5, now), fleet.Complete(r.Node, now), fleet.Preferences([]string{"m"}, []string{r.Node}, now),
		}
		if _, err := json.Marshal(answers); err != nil {
			t.Error(err)
		}
		fleet.Expire(now.Add(time.Hour))
	})
}
