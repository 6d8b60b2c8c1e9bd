package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestAColdStartIsOneLineAndCounted(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(24*MiB, 0)
	origin.SetShape(s3stub.Shape{FirstByte: 50 * time.Millisecond})
	origin.PutModel("m", files)
	origin.Put("next/w", synth.Noise(24*MiB, 1))
	n := newNode(t, origin.URL, "--log-format", "json", "--cache-size", "40MiB")
	url := n.listen()
	n.start().mustReadModel("m", files)
	eventually(t, "it is logged", func() bool { return n.logged("cold start") > 0 })
	n.mustReadModel("m", files)
	var line struct {
		Model   string
		Origin  int64   `json:"origin_bytes"`
		Disk    int64   `json:"disk_bytes"`
		Blocked float64 `json:"blocked_seconds"`
	}
	for text := range strings.Lines(n.process.Log()) {
		if strings.Contains(text, "cold start") {
			check(t, json.Unmarshal([]byte(text), &line))
		}
	}
	if n.logged("cold start") != 1 || line.Model != "m" || line.Origin+line.Disk != files.Size() || line.Blocked < 0.05 {
		t.Errorf("got %+v", line)
	}
	eventually(t, "the next one pushes it out", func() bool { _, _, code := n.try("pull", "next"); return code == 0 })
	for name, least := range map[string]float64{
		`stoke_opens_total{tier="none"}`: 1, `stoke_opens_total{tier="disk"}`: float64(len(files)),
		"stoke_blocked_seconds_total":    line.Blocked - 0.001,
		"stoke_cold_start_seconds_count": 1, "stoke_origin_bytes_total": 48 * MiB * 0.99, "stoke_evictions_total": 1, "stoke_mount_up": 1,
	} {
		if got := metric(t, url, name); got < least {
			t.Errorf("%s is %v", name, got)
		}
	}
}

func TestListedModelsAreMirroredAndReloaded(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for _, name := range []string{"a", "b", "mine"} {
		origin.Put(name+"/w", synth.Noise(MiB, 1))
	}
	config := writeFile(t, "\uFEFFmetadata-ttl: 1 s\r\nmodels:\r\n  - a\r\n  - later/\r\n  - mine\r\n")
	n := serve(t, origin, "--config", config)
	state := func(want string) {
		t.Helper()
		eventually(t, "the pinned models are "+want, func() bool {
			var list api.Models
			n.runJSON(&list, "ls")
			var got []string
			for _, m := range list.Models {
				if m.Pinned && m.Tier == api.TierDisk {
					got = append(got, m.Model)
				}
			}
			return strings.Join(got, " ") == want
		})
	}
	reload := func(text string) {
		check(t, os.WriteFile(config, []byte(text), 0o600))
		check(t, syscall.Kill(n.process.PID(), syscall.SIGHUP))
	}
	state("a mine")
	n.fails(1, []string{"unpin", "a"}, "`models` list")
	n.fails(1, []string{"evict", "a"}, "`models` list")
	n.run("pin", "mine")
	origin.Put("later/w", text("w"))
	origin.Put("a/w", synth.Noise(2*MiB, 2))
	eventually(t, "the new revision is fetched", func() bool { _, sent := origin.Sent("a/"); return sent >= 3*MiB })
	state("a later mine")

	reload("models:\n  - b\n  - name: c\n")
	eventually(t, "the mistake is named", func() bool { return n.logged("line 3") > 0 })
	state("a later mine")
	reload("models: [b, " + n.path("later") + "]")
	state("b later mine")
	n.stop()
	check(t, os.WriteFile(config, nil, 0o600))
	n.start()
	state("mine")
}
