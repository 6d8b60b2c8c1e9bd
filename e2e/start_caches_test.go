package e2e

// Start caches in the daemon: whom they reach, what they take, and how they travel.

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/synth"
)

var usualRun = api.RunRequest{Model: "m", Key: "k"}

func bundleOf(t testing.TB, name string, content synth.Content) []byte {
	var packed bytes.Buffer
	out := tar.NewWriter(&packed)
	check(t, out.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: content.Size}))
	_, err := io.Copy(out, content.Reader())
	check(t, err)
	check(t, out.Close())
	return packed.Bytes()
}

func saveOf(run api.RunRequest, bundle []byte) api.SaveRequest {
	return api.SaveRequest{RunRequest: run, SHA256: fmt.Sprintf("%x", sha256.Sum256(bundle)), Bytes: int64(len(bundle)), Generation: 1}
}

func save(t testing.TB, node *client.Node, run api.RunRequest, bundle []byte) error {
	_, err := node.SaveStartCache(t.Context(), saveOf(run, bundle), bytes.NewReader(bundle))
	return err
}

func restore(t testing.TB, node *client.Node, run api.RunRequest) ([]byte, error) {
	_, body, err := node.RestoreStartCache(t.Context(), run)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func expectRestore(t testing.TB, node *client.Node, run api.RunRequest, want []byte) {
	t.Helper()
	if got, err := restore(t, node, run); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the restore gave %d other bytes, %v", len(got), err)
	}
}

func expectNoRestore(t testing.TB, node *client.Node, run api.RunRequest, status int) {
	t.Helper()
	if got, err := restore(t, node, run); !hasStatus(err, status) {
		t.Errorf("the restore gave %d bytes, %v; want %d", len(got), err, status)
	}
}

func TestAStartCacheReachesOnlyWhoCouldHaveWrittenIt(t *testing.T) {
	t.Parallel()
	reads, operates, other := tokenFile(t, "reads-a"), tokenFile(t, "operates-a"), tokenFile(t, "operates-b")
	k := newKubelet(t, oneModel(t), "--config", writeFile(t, fmt.Sprintf(`
tenants:
  a: {prefixes: m, namespaces: [one, two], readers: {users: [4001, 4002], token-files: %s}, operators: {token-files: %s}}
  b: {prefixes: b, reads: m, operators: {token-files: %s}}`, reads, operates, other)))
	shell(t, `chmod 644 "$@"`, reads, operates, other)
	e := k.engine()
	as := func(user uint32) *engine { return e.with(func(e *engine) { e.user = user }) }
	callers := []*engine{e, as(4001), as(4002), as(4001).flagged("--token-file", operates), as(4001).flagged("--token-file", other)}
	for i, caller := range callers {
		caller.says(fmt.Sprint("WORD=caller-", i), "miss", "saved")
	}
	for i, caller := range callers {
		caller.says("", fmt.Sprint("found caller-", i))
	}

	script := e.with(func(e *engine) { e.script = "echo ran" })
	script.flagged("--token-file", reads).says("", "no start cache: a reader's token", "ran")
	script.with(func(e *engine) { e.user = 4003 }).says("", "no start cache: user 4003 is in no tenant", "ran")
	bundle := bundleOf(t, "code", text("ours"))
	if err := save(t, k.WithToken("reads-a"), usualRun, bundle); !hasStatus(err, http.StatusForbidden) {
		t.Errorf("a reader's token gave %v", err)
	}
	expectNoRestore(t, k.WithToken("reads-a"), usualRun, http.StatusForbidden)

	check(t, save(t, k.pod("first", "one", "m"), usualRun, bundle))
	expectRestore(t, k.pod("second", "one", "m"), usualRun, bundle)
	expectNoRestore(t, k.pod("third", "two", "m"), usualRun, http.StatusNotFound)
	expectNoRestore(t, k.Node, usualRun, http.StatusNotFound)

	theirs, err := k.WithToken("operates-b").Contents(t.Context())
	if err != nil || len(theirs.StartCaches) != 1 || theirs.StartCaches[0].Tenant != "b" {
		t.Errorf("the tenant b sees %+v, %v", theirs.StartCaches, err)
	}
	for _, c := range k.expectStartCaches(len(callers) + 1) { // No name leads to one.
		for _, name := range []string{"m//" + c.ID, "m/" + c.ID} {
			if _, err := k.Files(t.Context(), name); !hasStatus(err, http.StatusNotFound) {
				t.Errorf("%s gave %v", name, err)
			}
		}
	}
}

func TestABadSaveLeavesTheLastStartCache(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	good, next := bundleOf(t, "k", synth.Noise(3*MiB, 1)), bundleOf(t, "k", synth.Noise(3*MiB, 2))
	check(t, save(t, n.Node, usualRun, good))

	escapes := bundleOf(t, "../k", text("x"))
	huge := saveOf(usualRun, next)
	huge.Bytes = 2<<30 + 1
	for words, c := range map[string]struct {
		request api.SaveRequest
		body    io.Reader
	}{
		"does not match its sha256": {saveOf(usualRun, next), bytes.NewReader(good)},
		"not a plain one":           {saveOf(usualRun, escapes), bytes.NewReader(escapes)},
		"over the limit of 2":       {huge, synth.Noise(huge.Bytes, 1).Reader()},
		"ContentLength":             {saveOf(usualRun, next), io.LimitReader(bytes.NewReader(next), 2*MiB)},
	} {
		if _, err := n.SaveStartCache(t.Context(), c.request, c.body); !strings.Contains(fmt.Sprint(err), words) {
			t.Errorf("got %v; want %q", err, words)
		}
		expectRestore(t, n.Node, usualRun, good)
		eventually(t, "its part has gone", func() bool { return len(n.contents().StartCaches) == 1 })
	}

	// The daemon dies with half of the next one.
	body, feed := io.Pipe()
	defer feed.Close()
	go func() { _, _ = n.SaveStartCache(t.Context(), saveOf(usualRun, next), body) }()
	_, err := feed.Write(next[:2*MiB])
	check(t, err)
	eventually(t, "a part has arrived", func() bool { return len(n.contents().StartCaches) == 2 })
	n.run("pull", "m") // It syncs the cache.
	n.kill()
	n.start()
	expectRestore(t, n.Node, usualRun, good)
	check(t, save(t, n.Node, usualRun, next))
	expectRestore(t, n.Node, usualRun, next)
	n.expectStartCaches(1)
}

func TestReplicasThatSaveAtOnceLeaveOneWholeBundle(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	var bundles [][]byte
	for seed := range uint64(3) {
		bundles = append(bundles, bundleOf(t, "k", synth.Noise(5*MiB, seed)))
	}
	isOneOfThem := func(got []byte) bool {
		return bytes.Equal(got, bundles[0]) || bytes.Equal(got, bundles[1]) || bytes.Equal(got, bundles[2])
	}
	var replicas sync.WaitGroup
	for i := range 6 {
		replicas.Go(func() {
			for round := range 5 {
				if err := save(t, n.Node, usualRun, bundles[(i+round)%3]); err != nil && !hasStatus(err, http.StatusConflict) {
					t.Errorf("a save gave %v", err)
				}
				if got, err := restore(t, n.Node, usualRun); err == nil && !isOneOfThem(got) {
					t.Error("a restore gave a mix")
				}
			}
		})
	}
	replicas.Wait()
	if got, err := restore(t, n.Node, usualRun); err != nil || !isOneOfThem(got) {
		t.Errorf("the last restore gave %d bytes, %v", len(got), err)
	}
}

// damageLargest changes a byte of the largest cache file.
func (n *node) damageLargest() {
	shell(n.t, `printf rot | dd of="$1" bs=1 seek=5000000 conv=notrunc status=none`, n.largestBlob())
}

func TestADamagedStartCacheIsAMiss(t *testing.T) {
	t.Parallel()
	origin, image := oneModel(t), scratch(t)+"/image"
	n := newNode(t, origin.URL)
	n.cache = mountImage(t, image, "128M") + "/cache"
	n.start()
	e := n.engine()
	const large = "BYTES=12000000;WORD="
	e.says(large+"first", "saved")
	n.damageLargest()
	e.says(large+"second", "miss", "compiled\n", "saved")
	check(t, os.Remove(n.largestBlob()))
	e.says(large+"third", "miss", "compiled\n", "saved")
	e.says("", "found third")
	n.damageLargest()
	expectWords(t, n.run("verify", "m"), "start cache")
	n.expectStartCaches(0)

	// Rot changes no time of the file.
	content := synth.Noise(8*MiB, 1)
	check(t, save(t, n.Node, usualRun, bundleOf(t, "k", content)))
	rot(t, image, content, 5*MiB-512)
	shell(t, `dd if="$1" iflag=nocache count=0 status=none`, n.largestBlob())
	if got, err := restore(t, n.Node, usualRun); err == nil || len(got) > 5*MiB {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
	expectNoRestore(t, n.Node, usualRun, http.StatusNotFound)
}

func TestStartCachesTakeRoomAsModelsDo(t *testing.T) {
	t.Parallel()
	origin := oneModel(t)
	origin.Put("large/w.safetensors", weightsFile(56*MiB, 1))
	n := serve(t, origin, "--cache-size", "64MiB", "--config", writeFile(t, fmt.Sprintf(`
tenants: {b: {prefixes: b, reads: m, cache-quota: 4MiB, operators: {token-files: %s}}}`, tokenFile(t, "operates-b"))))
	bundle := bundleOf(t, "k", synth.Noise(3*MiB, 1))
	keyed := func(key any) api.RunRequest { return api.RunRequest{Model: "m", Key: fmt.Sprint(key)} }

	// The tenant who saves pays, whoever owns the model.
	ofB := n.WithToken("operates-b")
	check(t, save(t, ofB, keyed(1), bundle))
	check(t, save(t, ofB, keyed(2), bundle))
	expectNoRestore(t, ofB, keyed(1), http.StatusNotFound)
	err := save(t, ofB, keyed(3), bundleOf(t, "k", synth.Noise(5*MiB, 1)))
	if !hasStatus(err, http.StatusInsufficientStorage) || !strings.Contains(err.Error(), "the cache quota of b") {
		t.Errorf("got %v", err)
	}
	expectRestore(t, ofB, keyed(2), bundle)

	check(t, save(t, n.Node, usualRun, bundleOf(t, "k", synth.Noise(20*MiB, 1))))
	all := n.contents()
	total := all.OtherBytes
	for _, c := range all.StartCaches {
		total += c.DiskBytes
	}
	if used := n.status().Cache.UsedBytes; total != used || total-all.OtherBytes < 23*MiB {
		t.Errorf("%+v does not add up to %d", all, used)
	}
	n.run("pull", "large")
	expectNoRestore(t, n.Node, usualRun, http.StatusNotFound)
	expectRestore(t, ofB, keyed(2), bundle)

	for key := range 20 {
		check(t, save(t, n.Node, keyed(key), bundleOf(t, "k", text("small"))))
	}
	n.expectStartCaches(16 + 1)
	n.run("evict", "m")
	n.expectStartCaches(0)
}

func (s *service) awaitStartCache(node string) {
	s.t.Helper()
	eventually(s.t, node+" has reported a start cache", func() bool {
		found, err := s.Locality(s.t.Context(), "m", 0)
		check(s.t, err)
		for _, n := range found.Nodes {
			if n.Node == node {
				return n.StartCache
			}
		}
		return false
	})
}

func TestAStartCacheTravelsBetweenPeers(t *testing.T) {
	t.Parallel()
	origin, hints, h := oneModel(t), startHints(t), newHealth(t)
	nodes := hints.join(origin, "a b c")
	e := nodes[0].engine("--ready", h.url)
	p := e.spawn("BYTES=20000000", "WORD=from-a", "THEN=echo serves && exec sleep 600")
	awaitWords(t, p, "serves")
	h.isReady.Store(true)
	awaitWords(t, p, "start cache: saved")
	_ = p.Stop()
	hints.awaitStartCache("a")
	expectWords(t, nodes[2].run("where", "m"), "with a start cache")
	if best, _ := hints.Locality(t.Context(), "m", 1); best.Nodes[0].Node != "a" || best.Nodes[0].EngineSeconds == 0 {
		t.Errorf("got %+v", best)
	}

	e.on(nodes[1]).says("", "from the node a", "found from-a", "nothing")
	hints.awaitStartCache("b")
	nodes[0].kill()
	e.on(nodes[1]).says("", "from this node", "found from-a")

	// Of the two holders one is dead, and the other's copy is damaged.
	nodes[1].damageLargest()
	e.on(nodes[2]).says("WORD=from-c", "miss", "did not arrive whole", "compiled\n", "saved")
	eventually(t, "the part has gone", func() bool { return len(nodes[2].contents().StartCaches) == 1 })
}

func TestWithNoTokenStartCachesStayOnTheirNode(t *testing.T) {
	t.Parallel()
	origin, hints := oneModel(t), startHints(t, "--token-file", "")
	hints.tokenFile = ""
	nodes := hints.join(origin, "a b")
	e := nodes[0].engine()
	e.says("", "saved")
	hints.await("m", "a=disk b=none")
	e.on(nodes[1]).says("", "miss", "needs a --token-file")
}

// Each user's folder has a path of its own, and engines write that path into their caches.
func TestPodsThatRunAsDifferentUsersShareNoStartCache(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	k.startCache, k.namespace = "true", "ours"
	check(t, k.publish("volume", "m"))
	defer k.unpublish("volume")
	e := k.engine().with(func(e *engine) { e.model = k.pods + "/volume" })
	as := func(user uint32) *engine { return e.with(func(e *engine) { e.user = user }) }
	as(4001).says("WORD=first", "miss", "saved")
	as(4002).says("WORD=second", "miss", "saved")
	as(4001).says("", "found first")
}

func TestAContainerWithNoStokeGetsAStartCacheFromItsVolume(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	k.startCache = "true"
	start := func(volume, namespace, word string, words ...string) {
		t.Helper()
		k.namespace = namespace
		check(t, k.publish(volume, "m"))
		defer k.unpublish(volume)
		emptyDir := scratch(t)
		check(t, os.Chmod(emptyDir, 0o777))
		// The orphan would stay a zombie if the container's first process did not reap it.
		const then = `THEN=test -s $1/w.safetensors && (true &) && while grep -qs "(sh) Z" /proc/[0-9]*/stat; do sleep 0.02; done`
		args := []string{"/models/.stoke", "run", "/models", "--", "sh", "-c", compile, "sh", "{}"}
		out, err := container(t, args, []string{"WORD=" + word, then}, k.pods+"/"+volume+":/models", emptyDir+":/var/tmp").CombinedOutput()
		if err != nil {
			t.Errorf("%v: %s", err, out)
		}
		expectWords(t, string(out), words...)
	}
	start("first", "ours", "ours", "miss", "saved")
	start("second", "ours", "", "hit", "found ours")
	start("third", "theirs", "theirs", "miss")

	k.startCache = "yes please"
	if err := k.publish("bad", "m"); !strings.Contains(fmt.Sprint(err), "the attribute startCache") {
		t.Errorf("got %v", err)
	}
}
