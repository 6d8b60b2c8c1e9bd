package e2e

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestLsHasItsFixedShape(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2})
	origin.PutModel("llama/3.1-8b", files)
	n := serve(t, origin)
	if got := strings.Join(strings.Fields(n.run("ls", "--json")), ""); got != `{"models":[]}` {
		t.Errorf("an empty cache gives %s", got)
	}
	n.run("pull", "llama/3.1-8b/", "--pin")
	for _, name := range []string{"", "llama", n.path("llama/3.1-8b")} {
		var got struct{ Models []map[string]any }
		n.runJSON(&got, "ls", name)
		m, size := got.Models[0], float64(files.Size())
		if len(got.Models) != 1 || m["model"] != "llama/3.1-8b" || m["tier"] != "disk" || m["total_bytes"] != size || m["cached_bytes"] != size ||
			m["pinned"] != true || !regexp.MustCompile(`^[0-9a-f]{40}$`).MatchString(m["revision"].(string)) {
			t.Errorf("ls %q gave %v", name, got)
		}
	}
	row := regexp.MustCompile(`llama/3.1-8b +[0-9a-f]{12} +disk +100% +4.1 MiB +model.safetensors +pinned`)
	if table := n.run("ls"); !row.MatchString(table) {
		t.Errorf("got\n%s", table)
	}
}

func TestPullChoosesACheckpoint(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), mixedFolder()
	origin.PutModel("m", files)
	origin.Put("gguf/q4.gguf", synth.Noise(MiB, 1))
	origin.Put("gguf/q8.gguf", synth.Noise(2*MiB, 2))
	n := serve(t, origin)
	var m api.Model
	n.runJSON(&m, "pull", "m")
	if m.Checkpoint != "model.safetensors" || m.TotalBytes > 25*MiB {
		t.Errorf("got %+v", m)
	}
	n.mustHaveFetchedOnce(origin.Requests(), m.TotalBytes)
	n.runJSON(&m, "pull", "m", "--all")
	if m.CachedBytes != files.Size() {
		t.Errorf("got %+v", m)
	}
	n.fails(1, []string{"pull", "gguf"}, "q4.gguf, q8.gguf", "--all")
	n.run("pull", "gguf/q4.gguf", "--pin")
	n.runJSON(&m, "pull", "gguf/q8.gguf")
	if m.Model != "gguf" || m.TotalBytes != 2*MiB {
		t.Errorf("got %+v", m)
	}
	n.run("evict", "gguf/q8.gguf")
	if m := n.model("gguf/q4.gguf"); m.Tier != api.TierDisk {
		t.Errorf("evicting one checkpoint left the other as %+v", m)
	}
}

func TestMistakesInCommands(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("org/m/w", text("w"))
	n := serve(t, origin)
	for command, c := range map[string]struct {
		code  int
		words string
	}{
		"pull nope": {1, "no model"}, "pull org": {1, "models inside"}, "pull ../x": {1, `".."`}, "pull /etc": {1, "not under the mount"},
		"evict nope": {1, "no model"}, "ls nope": {1, "no model"}, "status --socket " + n.socket + "x": {1, "stoke serve"},
		"pull": {2, "MODEL is missing"}, "pin a b": {2, "unexpected"}, "pull m --to tape": {2, "disk, memory, gpu"},
		"frobnicate": {2, "unknown command"}, "ls --wide": {2, "unknown flag"}, "completion csh": {2, "bash"},
	} {
		n.fails(c.code, strings.Fields(command), c.words)
	}
}

func TestFlagBeatsEnvironmentBeatsFile(t *testing.T) {
	t.Parallel()
	origin, config := newOrigin(t), scratch(t)+"/stoke.yaml"
	origin.Put("m/w", text("w"))
	const settings = "\uFEFFsource:\r\n  a: s3://models\r\nnode: file\r\ncache-size: 1 gb\r\npassthrough: off\r\n"
	check(t, os.WriteFile(config, []byte(settings), 0o600))
	n := newNode(t, origin.URL, "--config", config, "--node", "flag")
	n.env = append(n.env, "STOKE_SOURCE=", "STOKE_NODE=env", "STOKE_CACHE_SIZE=512Mi")
	if s := n.start().status(); s.Node != "flag" || s.Cache.LimitBytes != 512*MiB || s.Mount.Mode != api.ModeFUSE {
		t.Errorf("got %+v", s)
	}
	n.mustRead("a/m/w", text("w"))
	check(t, os.WriteFile(config, []byte("node: x\ncache-sise: 1G\n"), 0o600))
	n.fails(2, []string{"serve", "--config", config}, "line 2", "cache-sise", `"cache-size"`)
}

func TestReportsWriteOnlyJSON(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2, GGUF: true}))
	n := serve(t, origin)
	for _, command := range []string{
		"pull m", "pin m", "ls", "status", "verify", "unpin m", "inspect " + n.path("m"), "evict m", "doctor", "version", "demo --size 8MiB",
	} {
		if out := n.run(append(strings.Fields(command), "--json")...); !json.Valid([]byte(out)) {
			t.Errorf("%s wrote %s", command, out)
		}
		if out := n.run(strings.Fields(command)...); out == "" || json.Valid([]byte(out)) {
			t.Errorf("%s wrote %q", command, out)
		}
	}
	if script := n.run("completion", "bash"); !strings.Contains(script, "complete") {
		t.Errorf("got %s", script)
	}
}

func TestAConfigAsPeopleWriteItMeansTheSame(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("a/m/w", text("w"))
	n := newNode(t, origin.URL, "--no-mount")
	for _, config := range []string{
		"cache-size: 1GiB\nmetadata-ttl: 90s\ns3-anonymous: true\nmodels: [a/m]\ntenants: {t: {prefixes: [a], cache-quota: 512MiB}}\n",
		"\uFEFFCache_Size: 1024 mib\r\nmetadata-ttl: 1.5 min\r\ns3-anonymous: Yes\r\nscrub-interval: off\r\n" +
			"models: a/m/\r\ntenants:\r\n  t:\r\n    prefixes: a/*\r\n    cache_quota: 50 %\r\n",
	} {
		n.start("--config", writeFile(t, config)).awaitDisk("a/m")
		if m := n.model("a/m"); n.status().Cache.LimitBytes != 1<<30 || !m.Pinned || m.Tenant != "t" {
			t.Errorf("%q gave %+v", config, m)
		}
		n.stop()
	}
	for _, second := range []string{
		"cache-size: 1,5G", "metadata-ttl: 90", "s3-anonymous: maybe", "scrub-speed: 5",
		"models: [a, ../b]", "tenants: {t: {prefix: a}}", "hub-alias: {a/b/c: x}",
	} {
		n.fails(2, []string{"serve", "--config", writeFile(t, "\uFEFFnode: n\r\n"+second+"\r\n")}, "line 2")
	}
}
