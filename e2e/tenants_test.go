package e2e

import (
	"encoding/csv"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

func writeFile(t testing.TB, content string) string {
	path := scratch(t) + "/file.yaml"
	check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestOneTenantsChurnSparesAnothersShare(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for _, name := range strings.Fields("a/0 a/1 b/0 b/1 b/2 b/3 rest/0 rest/1 rest/2 rest/3 rest/4 high/0") {
		origin.Put(name+"/w", synth.Noise(12*MiB, 1))
	}
	origin.Put("b/huge/w", synth.Noise(90*MiB, 2))
	origin.Put("rest/huge/w", synth.Noise(60*MiB, 2))
	n := serve(t, origin, "--cache-size", "80MiB", "--tenants", writeFile(t, `
a: {prefixes: a, cache-quota: 30MiB}
b: {prefixes: [b/], cache-quota: 26MiB}
high: {prefixes: high, priority: 5}`))
	for _, name := range strings.Fields("a/0 a/1 high/0 b/0 b/1 b/2 b/3 rest/0 rest/1 rest/2 rest/3 rest/4") {
		n.mustRead(name+"/w", synth.Noise(12*MiB, 1))
		n.quiet()
	}
	cached := func() (names string, ofB int64) {
		models, err := n.Models(t.Context(), "")
		check(t, err)
		for _, m := range models {
			names += m.Model + " "
			if m.Tenant == "b" {
				ofB += m.CachedBytes
			}
		}
		return names, ofB
	}
	if got, _ := cached(); !strings.HasPrefix(got, "a/0 a/1 b/2 b/3 ") || !strings.HasSuffix(got, "rest/4 ") {
		t.Errorf("the cache has %s", got)
	}
	n.fails(1, []string{"pull", "b/huge"}, "quota of b", "26 MiB")
	n.fails(1, []string{"pull", "rest/huge"}, "other tenants")
	n.mustRead("b/huge/w", synth.Noise(90*MiB, 2))
	n.mustRead("rest/huge/w", synth.Noise(60*MiB, 2))
	if _, ofB := cached(); ofB > 26*MiB || n.model("a/0").Tier != api.TierDisk || n.model("a/1").Tier != api.TierDisk {
		t.Errorf("b has %d bytes, and a has %+v and %+v", ofB, n.model("a/0"), n.model("a/1"))
	}
	n.run("pin", "rest/0")
	n.run("pin", "rest/1")
	n.fails(1, []string{"pin", "rest/2"}, "quotas leave")
	n.stop()
	n.fails(1, []string{"serve", "--cache-size", "50MiB", "--tenants", n.flags[3]}, "quotas come to more")
}

func TestCallersGetOnlyWhatTheirTenantMay(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for _, name := range strings.Fields("a/m ab/m secret/m shared/m outer/inner") {
		origin.Put(name+"/w.safetensors", weightsFile(MiB, 1))
	}
	origin.Put("outer/config.json", text("{}"))
	reads, operates := tokenFile(t, "reads-a"), tokenFile(t, "operates-a")
	k := newKubelet(t, origin, "--config", writeFile(t, fmt.Sprintf(`
tenants:
  a:
    prefixes: [a, outer/inner]
    reads: shared
    namespaces: [team-a]
    readers: {users: [4001], token-files: %s}
    operators: {users: [4002], token-files: %s}
  secret: {prefixes: secret}`, reads, operates)))
	k.stop()
	url := k.listen()
	k.start().run("pull", "secret/m", "--to", "memory")

	as := func(who, args string) (out string, ok bool) {
		cmd := k.command(t.Context(), strings.Fields(args)...)
		var uid uint32
		if _, err := fmt.Sscan(who, &uid); err != nil {
			uid, cmd.Args = 4003, append(cmd.Args, "--token-file", who)
			check(t, os.Chmod(who, 0o644))
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: 0}}
		said, err := cmd.CombinedOutput()
		return string(said), err == nil
	}
	for args, allowed := range map[string][2]bool{ // For a reader, and an operator.
		"status --json": {true, true}, "ls": {true, true}, "usage --json": {true, true}, "gpu ls": {true, true}, "ls shared/m": {true, true},
		"pull a/m": {false, true}, "verify a/m": {false, true}, "verify": {}, "pull shared/m": {}, "pull ab/m": {}, "pull outer/inner": {},
		"ls secret/m": {}, "ls secret/nope": {}, "evict secret/m": {}, "gpu unload secret/m": {}, "pin a/../secret/m": {},
	} {
		for i, who := range []string{"4001", "4002", reads, operates} {
			if out, ok := as(who, args); ok != allowed[i%2] || ok && strings.Contains(out, "secret") || strings.Contains(out, "no model") {
				t.Errorf("%s as %s: %s", args, who, out)
			}
		}
	}
	for _, stranger := range []string{"4003", tokenFile(t, "wrong")} {
		if out, ok := as(stranger, "status"); ok {
			t.Errorf("a stranger got %s", out)
		}
	}
	for route, want := range map[string]int{
		"/a/m/resolve/main/w.safetensors":      200,
		"/secret/m/resolve/main/w.safetensors": 404,
		"/v1/blocks":                           401,
		"/v1/files?model=secret/m":             403,
	} {
		if got, _, _ := ask(t, "GET "+url+route, "Authorization", "Bearer reads-a"); got != want {
			t.Errorf("%s gave %d", route, got)
		}
	}
	if got, _, _ := ask(t, "GET "+url+"/v1/models"); got != http.StatusUnauthorized {
		t.Errorf("no token gave %d", got)
	}
	if _, err := k.WithToken("reads-a").Attach(t.Context(), api.ResidentRequest{Model: "secret/m", Device: "cpu"}); err == nil {
		t.Error("attached to another tenant's model")
	}
	for pod, want := range map[string]codes.Code{
		"team-a a/m": codes.OK, "team-a shared/m": codes.OK, "team-a secret/m": codes.PermissionDenied,
		"team-a outer/inner": codes.PermissionDenied,
		"other a/m":          codes.PermissionDenied, " a/m": codes.PermissionDenied,
	} {
		var model string
		k.namespace, model, _ = strings.Cut(pod, " ")
		if status.Code(k.publish("v", model)) != want {
			t.Errorf("%s gave %v", pod, k.publish("v", model))
		}
		k.unpublish("v")
	}
}

func TestTenantsShareNoGPUCopyAndKeepToTheirQuota(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for _, name := range strings.Fields("a/0 a/1 b/0 rest/0 rest/1") {
		origin.Put(name+"/w.safetensors", weightsFile(10*MiB, 1))
	}
	n := newNode(t, origin.URL, "--no-mount", "--gpu-memory", "32MiB", "--memory-size", "1MiB", "--tenants", writeFile(t, fmt.Sprintf(`
a: {prefixes: a, gpu-quota: 15MiB}
b: {prefixes: b, reads: a, readers: {token-files: %s}}`, tokenFile(t, "b"))))
	n.env = append(n.env, fakeCUDA(t))
	n.start()
	for _, name := range strings.Fields("a/0 a/1 b/0 rest/0 rest/1") {
		n.run("gpu", "load", name)
	}
	n.awaitResidents("a/1 GPU 0, rest/0 GPU 0, rest/1 GPU 0")
	mine, err := n.Attach(t.Context(), api.ResidentRequest{Model: "a/1"})
	check(t, err)
	defer mine.Close()
	n.fails(1, []string{"gpu", "load", "a/0", "--device", "cuda:1"}, "GPU quota of a")
	theirs, err := n.WithToken("b").Attach(t.Context(), api.ResidentRequest{Model: "a/1"})
	check(t, err)
	defer theirs.Close()
	n.awaitResidents("a/1 GPU 1, rest/1 GPU 0, a/1 GPU 1")
	eventually(t, "both are charged", func() bool {
		used, _ := n.Usage(t.Context(), api.UsageRequest{})
		return used.Tenants[0].GPUByteHours > 0 && used.Tenants[1].GPUByteHours > 0 && used.Tenants[1].Starts == 1
	})
}

func TestUsageSurvivesRestarts(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(8*MiB, 0)
	origin.PutModel("a/m", files)
	n := serve(t, origin, "--node", "007", "--tenants", writeFile(t,
		`{"=cmd|' /C x'!A1": {prefixes: a}, "Mar-1": {prefixes: b}, "plain, é": {prefixes: c}}`))
	n.run("pull", "a/m")
	fetched := n.status().Origin.Bytes
	n.kill()
	n.start().mustReadModel("a/m", files)
	var used api.Usage
	eventually(t, "the cache is charged", func() bool { n.runJSON(&used, "usage"); return used.Tenants[0].CacheByteHours > 0 })
	n.kill()
	n.start()
	rows, err := csv.NewReader(strings.NewReader(n.run("usage", "--csv"))).ReadAll()
	check(t, err)
	got := fmt.Sprint(rows[1][:2], rows[1][4:7], rows[2][0], "|", rows[3][0])
	if got != fmt.Sprintf("['=cmd|' /C x'!A1 '007] [%d 0 1]'Mar-1|plain, é", fetched) || rows[1][7] == "0" {
		t.Errorf("got %q", rows)
	}
	table := n.run("usage", "--daily", "--since", used.Since)
	if !strings.Contains(table, used.Since) || !strings.Contains(n.run("usage", "--until", "2001-1-1"), "Nothing") {
		t.Errorf("got %s", table)
	}
	n.fails(2, []string{"usage", "--since", "yesterday"}, "2026-12-25")
}

func TestNoSecretLeaks(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := newNode(t, origin.URL, "--log-level", "debug", "--read-timeout", "500ms", "--token-file", tokenFile(t, "SECRET-1"),
		"--reader-token-file", tokenFile(t, "SECRET-2"))
	n.env = append(n.env, "AWS_SECRET_ACCESS_KEY=SECRET-3", "AWS_SESSION_TOKEN=SECRET-4")
	check(t, os.Mkdir(n.cache, 0o755))
	url := n.listen()
	n.start().model("m")
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprintf(w, "<Error><Code>ExpiredToken</Code><Message>%s</Message></Error>", r.Header.Get("X-Amz-Security-Token"))
		return true
	})
	_, _, metrics := ask(t, "GET "+url+"/metrics")
	_, _, refusal := ask(t, "GET "+url+"/v1/status", "Authorization", "Bearer SECRET-5")
	said := string(metrics) + string(refusal)
	for _, args := range []string{
		"pull m", "status --json", "ls --token-file SECRET-6", "serve --source s3://key:SEC/RET-7@bucket", "serve --hints http://u:SECRET-8@host",
		"serve --cache-dir " + n.cache + "2 --socket " + n.socket + "2 --no-mount --source hf:// --hf-endpoint http://u:SECRET-9@127.0.0.1:1",
	} {
		out, errOut, _ := n.try(strings.Fields(args)...)
		said += out + errOut
	}
	for line := range strings.Lines(said + n.process.Log()) {
		if strings.Contains(line, "RET-") {
			t.Error(line)
		}
	}
	if open := shell(t, `find "$1" -perm /077`, n.cache); open != "" {
		t.Errorf("others may use %s", open)
	}
}

func TestACallerThatFloodsIsSlowedAlone(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := newNode(t, origin.URL, "--no-mount", "--reader-token-file", tokenFile(t, "flood"), "--read-timeout", "1h")
	n.start()
	origin.SetFault(hangAll)
	group, ctx := errgroup.WithContext(t.Context())
	for range 600 {
		group.Go(func() error { _, err := n.WithToken("flood").Models(ctx, "m"); return err })
	}
	n.status()
	if refusal, ok := errors.AsType[*api.Error](group.Wait()); !ok || refusal.Status != http.StatusTooManyRequests {
		t.Errorf("got %v", refusal)
	}
}
