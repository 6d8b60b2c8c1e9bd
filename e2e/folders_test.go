package e2e

// Model folders as people keep them: what a pull takes, and what a name means.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// folderOf makes small files of these names. Weights hold one tensor that is named for their file.
func folderOf(names string) synth.Model {
	files := synth.Model{}
	for i, name := range strings.Fields(names) {
		one := []synth.Tensor{{Name: name, Shape: []int64{64, 1024}}}
		switch {
		case strings.HasSuffix(name, ".safetensors"):
			files[name] = synth.Safetensors(one, uint64(i))
		case strings.HasSuffix(name, ".gguf"):
			files[name] = synth.GGUF(one, 1, 0, 1, uint64(i))
		case strings.HasSuffix(name, ".json"):
			files[name] = text(fmt.Sprintf(`{"file": %q}`, name))
		default:
			files[name] = synth.Noise(100_000+int64(i), uint64(i))
		}
	}
	return files
}

func (n *node) pull(args ...string) (pulled api.Pulled) {
	n.t.Helper()
	n.runJSON(&pulled, append([]string{"pull"}, args...)...)
	return pulled
}

func leftOut(pulled api.Pulled) string {
	var list []string
	for _, f := range pulled.LeftOut {
		list = append(list, f.Path+":"+f.Reason)
	}
	return strings.Join(list, " ")
}

// attachedNames gives the tensors that an attach in RAM gets.
func (n *node) attachedNames(name string) string {
	n.t.Helper()
	lease, err := n.Attach(n.t.Context(), api.ResidentRequest{Model: name, Device: "cpu"})
	check(n.t, err)
	defer lease.Close()
	var names []string
	for _, tensor := range lease.Tensors {
		names = append(names, tensor.Name)
	}
	return strings.Join(names, " ")
}

func syncedCache() synth.Model {
	files := folderOf("snapshots/abc/config.json snapshots/abc/model.safetensors")
	files["refs/main"] = text("abc")
	return files
}

var wholeFolders = map[string]synth.Model{
	"embedder": folderOf("modules.json config.json model.safetensors 1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors"),
	"triton":   folderOf("config.pbtxt 1/model.onnx"),
	"mlflow":   folderOf("MLmodel data/model.pth"),
	"onnx":     folderOf("model.onnx weights.bin"),
	"vision":   folderOf("m-Q4_K_M.gguf mmproj-F16.gguf"),
	"speech":   folderOf("config.json model.safetensors codec/config.json codec/model.safetensors"),
	"cache":    syncedCache(),
}

func TestAPinnedFolderIsWholeWithoutItsSource(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for name, files := range wholeFolders {
		origin.PutModel("org/"+name, files)
	}
	k := newKubelet(t, origin)
	revisions := map[string]string{}
	for name, files := range wholeFolders {
		pulled := k.pull("org/"+name, "--pin")
		if pulled.TotalBytes != files.Size() || pulled.Tier != api.TierDisk || len(pulled.LeftOut) > 0 {
			t.Errorf("the pull of %s gave %+v", name, pulled)
		}
		revisions[name] = pulled.Revision
	}
	origin.Close()
	k.stop()
	k.start()
	for name, files := range wholeFolders {
		k.mustReadModel("org/"+name, files)
		k.mustReadModel("org/"+name+"@"+revisions[name], files)
		check(t, k.publish(name, "org/"+name))
		for file, content := range files {
			check(t, compareFile(k.pods+"/"+name+"/"+file, content))
		}
		k.unpublish(name)
	}
	var listed api.Models
	k.runJSON(&listed, "ls")
	if len(listed.Models) != len(wholeFolders)+1 { // No layout says that the codec is a part.
		t.Errorf("ls shows %+v", listed.Models)
	}
	for name, files := range wholeFolders {
		k.run("unpin", "org/"+name)
		var evicted api.Evicted
		k.runJSON(&evicted, "evict", "org/"+name)
		if evicted.FreedBytes < files.Size() {
			t.Errorf("evicting %s freed %d of %d bytes", name, evicted.FreedBytes, files.Size())
		}
	}
}

func TestAReadPrefetchesWhatItsLayoutLoads(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for name, files := range wholeFolders {
		origin.PutModel(name, files)
	}
	heap := folderOf("a.gguf b.safetensors llama/config.json llama/model.safetensors")
	origin.PutModel("heap", heap)
	n := serve(t, origin)
	for name, read := range map[string]string{
		"embedder": "model.safetensors", "triton": "1/model.onnx", "mlflow": "data/model.pth", "onnx": "model.onnx",
		"vision": "m-Q4_K_M.gguf", "cache": "snapshots/abc/model.safetensors",
	} {
		files := wholeFolders[name]
		n.mustRead(name+"/"+read, files[read])
		n.awaitDisk(name)
		if m := n.model(name); m.TotalBytes != files.Size() {
			t.Errorf("%s is %+v", name, m)
		}
	}

	// A file among others is no reason to fetch them.
	n.mustRead("heap/a.gguf", heap["a.gguf"])
	n.quiet()
	if _, sent := origin.Sent("heap/"); sent != heap["a.gguf"].Size {
		t.Errorf("%d bytes were fetched for a file of %d", sent, heap["a.gguf"].Size)
	}
}

const everything = `config.json tokenizer.json model.safetensors pytorch_model.bin tf_model.h5 notes/unknown.dat .DS_Store
	optimizer.pt checkpoint-10/config.json checkpoint-10/model.safetensors adapters/a/adapter_config.json adapters/a/adapter_model.safetensors`

func TestAPullSaysWhatItLeftOut(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf(everything)
	origin.PutModel("m", files)
	n := serve(t, origin)
	const left = ".DS_Store:sidecar adapters/a/adapter_config.json:adapter adapters/a/adapter_model.safetensors:adapter " +
		"checkpoint-10/config.json:training checkpoint-10/model.safetensors:training optimizer.pt:training " +
		"pytorch_model.bin:format tf_model.h5:format"

	plan := n.pull("m", "--dry-run", "--pin")
	gets, _ := origin.Sent("")
	if gets > 0 || leftOut(plan) != left || len(plan.Files) != 4 || plan.Files[0].Role != api.RoleWeights || n.model("m").Pinned {
		t.Errorf("a dry run made %d GETs, and gave %+v", gets, plan)
	}
	got := n.run("pull", "m", "--dry-run")
	if !strings.Contains(strings.Join(strings.Fields(got), " "), "tf_model.h5 97.7 KiB leave out: another format") {
		t.Errorf("a dry run says\n%s", got)
	}
	pulled := n.pull("m")
	if _, sent := origin.Sent(""); leftOut(pulled) != left || sent != plan.TotalBytes {
		t.Errorf("the pull fetched %d bytes, and gave %+v", sent, pulled)
	}
	said := n.run("pull", "m")
	for _, words := range []string{"Left out 8 files", "another format", "pytorch_model.bin, tf_model.h5", "training state", "--all"} {
		if !strings.Contains(said, words) {
			t.Errorf("it says\n%swithout %q", said, words)
		}
	}
	if all := n.pull("m", "--all"); all.CachedBytes != files.Size() || len(all.LeftOut) > 0 {
		t.Errorf("--all gave %+v", all)
	}
}

func TestPatternsPickFiles(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf(everything)
	origin.PutModel("m", files)
	origin.PutModel("triton", folderOf("config.pbtxt labels.json 1/model.plan 2/model.plan"))
	origin.PutModel("gguf", folderOf("params.json q4.gguf q8.gguf"))
	n := serve(t, origin)
	for _, name := range []string{"m", "triton", "gguf"} {
		got := n.run("pull", name, "--include", "*.json")
		if !strings.Contains(got, "not all of its weights") || n.model(name).Tier != api.TierPartial {
			t.Errorf("with only its configs, it says %s", got)
		}
	}
	n.pull("m", "--include", "adapters/*", "--pin")
	if m := n.pull("m", "--exclude", "notes/"); !strings.Contains(leftOut(m), "notes/unknown.dat:filtered") || m.Tier != api.TierDisk {
		t.Errorf("got %+v", m)
	}
	for _, name := range []string{"notes", "pytorch_model", "optimizer"} {
		if gets, _ := origin.Sent("m/" + name); gets > 0 {
			t.Errorf("%s was fetched", name)
		}
	}
	n.stop()
	n.start()
	n.fails(1, []string{"evict", "m/adapters"}, "pinned", "stoke unpin m")
	n.run("evict", "m/model.safetensors")

	n.fails(1, []string{"pull", "m", "--include", "*.gguf"}, "no file", "*.gguf")
	n.fails(1, []string{"pull", "m", "--exclude", "*"}, "no file")
	n.fails(2, []string{"pull", "m", "--include", "[a"}, "--include", "not a pattern")
}

func TestPullTakesSeveralModels(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for i, name := range []string{"a", "b", "c"} {
		origin.Put(name+"/model.safetensors", weightsFile(12*MiB, uint64(i)))
	}
	n := serve(t, origin, "--cache-size", "32MiB")
	var got struct{ Models []api.Pulled }
	n.runJSON(&got, "pull", "a", "b")
	if len(got.Models) != 2 || got.Models[1].Model.Model != "b" || got.Models[1].Tier != api.TierDisk {
		t.Errorf("got %+v", got)
	}
	n.run("evict", "b")
	out, errOut, code := n.try("pull", "nope", "b")
	if code != 1 || !strings.Contains(out, "b is in the disk tier") || !strings.Contains(errOut, "nope") {
		t.Errorf("it exited with %d: %s%s", code, out, errOut)
	}
	if _, errOut, code := n.try("pull", "a", "b", "c"); code != 1 || !strings.Contains(errOut, "evicted to make room") {
		t.Errorf("three models in room for two exited with %d: %s", code, errOut)
	}
}

func TestAFolderOfModelsNeedsAll(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf("README.md a/config.json a/model.safetensors b/config.json b/model.safetensors")
	origin.PutModel("org", files)
	n := serve(t, origin)
	n.run("pull", "org/a")
	n.fails(1, []string{"pull", "org"}, "only holds other models", "--all")
	n.mustRead("org/README.md", files["README.md"])
	var listed api.Models
	n.runJSON(&listed, "ls")
	if len(listed.Models) != 1 {
		t.Errorf("ls shows %+v", listed.Models)
	}

	all := n.pull("org", "--all", "--pin")
	n.mustReadModel("org@"+all.Revision, files)
	if m := n.model("org/b"); m.Model != "org/b" || m.Tier != api.TierDisk {
		t.Errorf("a model inside it is %+v", m)
	}
	n.fails(1, []string{"evict", "org/b"}, "stoke unpin org`")
	n.fails(1, []string{"unpin", "org/a/model.safetensors"}, "stoke unpin org`")
	n.run("unpin", "org")
	n.run("pin", "org/a")
	n.fails(1, []string{"evict", "org"}, "stoke unpin org/a`")
	n.run("unpin", "org/a")
	n.run("evict", "org")
	if m := n.model("org/a"); m.CachedBytes > 0 {
		t.Errorf("a model inside it is %+v", m)
	}
}

func TestANestedFolderCanBeNamed(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf(everything)
	origin.PutModel("m", files)
	origin.PutModel("cache", syncedCache())
	n := serve(t, origin)
	for _, name := range []string{"m/checkpoint-10", "m/adapters/a", "cache/snapshots/abc"} {
		if m := n.pull(name); m.Model.Model != name || n.names(name+"@"+m.Revision) != n.names(name) {
			t.Errorf("%s gave %+v", name, m)
		}
	}
	if gets, _ := origin.Sent("m/model"); gets > 0 {
		t.Error("the model around them was fetched")
	}
	n.pull("m")
	n.run("evict", "m/adapters")
	if m, adapter := n.model("m"), n.model("m/adapters/a"); m.Tier != api.TierDisk || adapter.CachedBytes > 0 {
		t.Errorf("evicting the adapters left %+v and %+v", m, adapter)
	}
}

func TestTheHubAPIListsWholeTrees(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	trees := map[string]synth.Model{"org/embedder": wholeFolders["embedder"], "org/gguf": folderOf("README.md Q4_K_M/m.gguf Q8_0/m.gguf")}
	for name, files := range trees {
		origin.PutModel(name, files)
	}
	n := newNode(t, origin.URL, "--no-mount")
	url := n.listen()
	n.start()
	for name, files := range trees {
		var entries []struct{ Type, Path string }
		_, _, body := ask(t, "GET "+url+"/api/models/"+name+"/tree/main?recursive=true")
		check(t, json.Unmarshal(body, &entries))
		var got []string
		for _, e := range entries {
			if e.Type == "file" {
				got = append(got, e.Path)
			}
		}
		slices.Sort(got)
		if !slices.Equal(got, files.Names()) {
			t.Errorf("%s has %q", name, got)
		}
	}
}

func TestAnIncompleteCheckpointIsRefused(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf("config.json first.safetensors third.safetensors")
	files["model.safetensors.index.json"] = text(
		`{"weight_map": {"a": "first.safetensors", "b": "second.safetensors", "c": "third.safetensors"}}`)
	origin.PutModel("m", files)
	stale := folderOf("config.json pytorch_model.bin")
	stale["model.safetensors.index.json"] = files["model.safetensors.index.json"]
	origin.PutModel("stale", stale)
	k := newKubelet(t, origin)
	for _, command := range []string{"pull m", "pull m --all", "pull m --dry-run", "pin m", "gpu load m --device cpu"} {
		k.fails(1, strings.Fields(command), "incomplete", "second.safetensors")
	}
	if err := k.publish("v", "m"); status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), "second.safetensors") {
		t.Errorf("a volume gave %v", err)
	}
	k.mustReadModel("m", files)
	m, table := k.model("m"), k.run("ls")
	if m.Tier != api.TierPartial || m.Missing != "second.safetensors" || strings.Contains(table, "100%") {
		t.Errorf("with all that there is cached, it is %+v:\n%s", m, table)
	}
	k.run("pull", "stale")

	origin.PutModel("m", folderOf("second.safetensors"))
	if got := k.attachedNames("m"); got != "first.safetensors second.safetensors third.safetensors" {
		t.Errorf("once the upload has ended it attaches %s", got)
	}
}

// On a Hub an adapter's folder is no model of its own, but a part of its repo.
func TestReadingAnAdapterOrAnOptimizerChangesNothing(t *testing.T) {
	t.Parallel()
	files := folderOf(everything)
	files["optimizer.pt"] = synth.Noise(65*MiB, 1)
	origin, hub := newOrigin(t), hubstub.Start(t)
	origin.PutModel("org/m", files)
	hub.Commit("org/m", "main", files)
	for _, flags := range [][]string{nil, {"--source", "hf://", "--hf-endpoint", hub.URL}} {
		hints := startHints(t)
		n := hints.join(origin, "n", flags...)[0]
		for _, name := range []string{"adapters/a/adapter_config.json", "adapters/a/adapter_model.safetensors", "optimizer.pt"} {
			n.mustRead("org/m/"+name, files[name])
		}
		hints.await("org/m/adapters/a", "n=disk")
		if got := hints.tiers("org/m"); got == "n=disk" {
			t.Errorf("with only the adapter, the base model is %s", got)
		}
		if got := n.attachedNames("org/m"); got != "model.safetensors" {
			t.Errorf("the base model attaches %s", got)
		}
		n.mustRead("org/m/pytorch_model.bin", files["pytorch_model.bin"])
		eventually(t, "ls goes by the format that was read", func() bool { return n.model("org/m").Checkpoint == "pytorch_model.bin" })
		if m := n.pull("org/m", "--pin"); m.Checkpoint != "model.safetensors" || m.TotalBytes > MiB {
			t.Errorf("the pull gave %+v", m)
		}
	}
}

func TestWhereAndPrewarmHonourANamedCheckpoint(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", folderOf("q4.gguf q8.gguf"))
	nodes := hints.join(origin, "a b", "--no-mount")
	a, b := nodes[0], nodes[1]
	a.run("pull", "m/q4.gguf")
	b.run("pull", "m/q8.gguf")
	hints.await("m", "a=disk b=disk")
	if got := a.run("where", "m/q8.gguf", "--cached", "--nodelist"); got != "b\n" {
		t.Errorf("q8 is on %q", got)
	}
	var chosen api.Locality
	a.runJSON(&chosen, "prewarm", "m/q8.gguf", "--count", "2")
	if chosen.Nodes[0].Node != "b" || chosen.Nodes[1].Node != "a" {
		t.Errorf("prewarm chose %+v", chosen)
	}
	hints.await("m/q8.gguf", "a=disk b=disk")
	hints.await("m/q4.gguf", "a=disk b=none")
}

func TestOneMoreAdapterCostsNothing(t *testing.T) {
	t.Parallel()
	origin, hints, files := newOrigin(t), startHints(t), folderOf("config.json model.safetensors")
	origin.PutModel("m", files)
	nodes := hints.join(origin, "a b")
	a, b := nodes[0], nodes[1]
	before := a.pull("m", "--pin", "--to", "memory")
	hints.await("m", "a=memory b=none")

	origin.PutModel("m/adapters/new", folderOf("adapter_config.json adapter_model.safetensors"))
	after := b.pull("m", "--dry-run")
	eventually(t, "the new revision is the current one", func() bool {
		found, err := hints.Locality(t.Context(), "m", 0)
		return err == nil && found.Revision == after.Revision
	})
	hints.await("m", "a=memory b=none")

	now := a.pull("m")
	if _, sent := origin.Sent(""); now.Revision == before.Revision || !now.Pinned || now.Tier != api.TierMemory || sent != files.Size() {
		t.Errorf("%d bytes were sent, and the model is %+v", sent, now)
	}
	a.attachedNames("m")
	if residents := a.status().Residents; len(residents) != 1 {
		t.Errorf("the weights are in RAM as %+v", residents)
	}
	a.mustReadModel("m@"+before.Revision, files)
}

func TestATreeIsListedInOnePagedCall(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf("config.json model.safetensors")
	origin.PutModel("m", files)
	for i := range 1000 {
		origin.Put(fmt.Sprintf("m/adapters/%d/adapter_config.json", i), text("{}"))
	}
	lists := countListings(origin)
	n := serve(t, origin, "--metadata-ttl", "1h")
	n.mustRead("m/config.json", files["config.json"])
	if got := lists(); got > 6 { // The source's check, its root, the folder, and the pages of the tree.
		t.Errorf("opening its config took %d listings", got)
	}
	if left := n.pull("m").LeftOut; len(left) != 1000 || lists() > 6 {
		t.Errorf("a pull left %d files out", len(left))
	}
}

// countListings gives a function that gives, and resets, the number of listing requests.
func countListings(origin *s3stub.Server) func() int {
	listed := make(chan struct{}, 10_000)
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if r.URL.Query().Has("list-type") {
			listed <- struct{}{}
		}
		return false
	})
	return func() (n int) {
		for ; len(listed) > 0; n++ {
			<-listed
		}
		return n
	}
}

func TestAFolderThatCannotBeListedStopsOnlyAPull(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), wholeFolders["embedder"]
	origin.PutModel("m", files)
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		isTree := r.URL.Query().Has("list-type") && !r.URL.Query().Has("delimiter")
		if isTree {
			http.Error(w, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
		}
		return isTree
	})
	origin.PutModel("heap", folderOf("m.gguf other/x"))
	n := serve(t, origin)
	if got := n.attachedNames("m"); got != "model.safetensors" {
		t.Errorf("it attaches %s", got)
	}
	n.mustRead("m/model.safetensors", files["model.safetensors"])
	n.fails(1, []string{"pull", "m"}, "list the folders under m")
	n.fails(1, []string{"pull", "m/model.safetensors"}, "list the folders under m")
	n.run("pull", "heap/m.gguf")
}

func TestWhatIsPulledJustAfterItsUploadIsInTheMount(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), wholeFolders["embedder"]
	origin.Put("old/w", text("w"))
	n := serve(t, origin, "--metadata-ttl", "1h")
	n.names("")
	origin.PutModel("new/deep/m", files)
	n.run("pull", "new/deep/m", "--pin")
	origin.Close()
	n.mustReadModel("new/deep/m", files)
}

func TestAPullSaysWhenItCannotAskForANewRevision(t *testing.T) {
	t.Parallel()
	hub, next := hubstub.Start(t), twoShards(4*MiB, 1)
	hub.Commit("org/m", "main", twoShards(4*MiB, 0))
	n := hubNode(t, hub).start()
	n.run("pull", "org/m")

	hub.Commit("org/m", "main", next)
	hub.Limit(hubstub.API, 0, 4*time.Second)
	n.run("pull", "org/m")
	n.mustReadModel("org/m", next)

	hub.Set(hubstub.Settings{Hub: dropConnection})
	if _, said, code := n.try("pull", "org/m"); code != 0 || !strings.Contains(said, "last revision") {
		t.Errorf("with its source down, the pull exited with %d and said %q", code, said)
	}
}

func TestMovedComponentsAreNotTheSameWeights(t *testing.T) {
	t.Parallel()
	hub, a, b := hubstub.Start(t), weightsFile(MiB, 1), weightsFile(MiB, 2)
	n := hubNode(t, hub, "--no-mount").start()
	for _, folders := range [][2]string{{"text_1", "text_2"}, {"text_2", "text_3"}} {
		hub.Commit("org/m", "main", synth.Model{
			"model_index.json":                text("{}"),
			folders[0] + "/model.safetensors": a,
			folders[1] + "/model.safetensors": b,
		})
		n.run("pull", "org/m")
		if got := n.attachedNames("org/m"); got != folders[0]+"/layers.0.weight "+folders[1]+"/layers.0.weight" {
			t.Errorf("with the folders %s it attaches %s", folders, got)
		}
	}
}

func TestATreeOnAShare(t *testing.T) {
	t.Parallel()
	share, files := scratch(t), wholeFolders["embedder"]
	for name, content := range files {
		name = filepath.Join(share, "m", name)
		data, err := io.ReadAll(content.Reader())
		check(t, errors.Join(err, os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, data, 0o644)))
	}
	check(t, os.Mkdir(share+"/m/3_Normalize", 0o755))
	check(t, errors.Join(os.Symlink(".", share+"/m/latest"), os.Symlink("..", share+"/m/2_Dense/base")))
	n := newNode(t, "", "--source", "file://"+share).start()
	pulled := n.pull("m", "--pin")
	if pulled.TotalBytes != files.Size() {
		t.Errorf("with links that loop, the pull took %d bytes of %d", pulled.TotalBytes, files.Size())
	}
	n.mustRead("m/latest/config.json", files["config.json"])
	check(t, os.RemoveAll(share))
	n.mustReadModel("m@"+pulled.Revision, files)
}
