package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestAHeaderCostsAHeader(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	n := serve(t, origin, "--metadata-ttl", "0")
	for name, file := range map[string]synth.Content{
		"w.safetensors": weightsFile(1<<30, 1),
		"small.gguf":    synth.GGUF(tensors(1<<30), 10, 0, 1, 2),
		"large.gguf":    synth.GGUF(tensors(1<<30), 600_000, 0, 1, 3), // A header of 11 MB.
	} {
		header := int64(len(file.Head))
		for how, read := range map[string]func(key string){
			"read":    func(key string) { check(t, compare(n.open(key), file, 0, header)) },
			"mmap":    func(key string) { mapFile(t, n.path(key)).mustTouch(file, 0, header) },
			"inspect": func(key string) { n.run("inspect", n.path(key)) },
		} {
			key := how + "-" + name + "/" + name
			origin.Put(key, file)
			read(key)
			n.quiet()
			if _, sent := origin.Sent(key); sent > header+8*MiB {
				t.Errorf("%s of %s fetched %d bytes for a header of %d", how, name, sent, header)
			}
		}
	}
}

func TestEightReadersShareOneFetch(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(128*MiB, 1)
	origin.SetShape(s3stub.Typical)
	origin.Put("m/w.safetensors", file)
	n := serve(t, origin)
	var readers errgroup.Group
	for i := range int64(8) {
		f, start := n.open("m/w.safetensors"), i%4*file.Size/4
		readers.Go(func() error {
			if err := compare(f, file, start, file.Size-start); err != nil {
				return err
			}
			return compare(f, file, 0, start)
		})
	}
	check(t, readers.Wait())
	if _, sent := origin.Sent(""); sent > file.Size*105/100 {
		t.Errorf("the origin sent %d bytes for %d", sent, file.Size)
	}
}

// mixedFolder holds one model's weights six times over.
func mixedFolder() synth.Model {
	m := synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 2})
	m["consolidated.safetensors"] = weightsFile(12*MiB, 1)
	m["pytorch_model.bin"] = synth.Noise(12*MiB, 2)
	m["original/consolidated.00.pth"], m["original/params.json"] = synth.Noise(12*MiB, 3), text("{}")
	for i := range 4 {
		m[fmt.Sprintf("q%d-%05d-of-00002.gguf", 4+i/2*4, 1+i%2)] = synth.GGUF(tensors(12*MiB), 10, i%2, 2, uint64(4+i))
	}
	return m
}

func TestOnlyTheCheckpointBeingLoadedIsFetched(t *testing.T) {
	t.Parallel()
	files := mixedFolder()
	mistral := mixedFolder()
	delete(mistral, "model.safetensors.index.json")
	mistral["consolidated.safetensors.index.json"] = text(`{"weight_map": {"a": "left.safetensors", "b": "right.safetensors", "c": "../x"}}`)
	mistral["left.safetensors"], mistral["right.safetensors"] = weightsFile(12*MiB, 8), weightsFile(12*MiB, 9)
	for name, c := range map[string]struct {
		files      synth.Model
		read, rest string
	}{
		"shards":       {files, "model-00002-of-00002.safetensors", "model-00001-of-00002.safetensors model.safetensors.index.json"},
		"consolidated": {files, "consolidated.safetensors", ""},
		"bin":          {files, "pytorch_model.bin", ""},
		"gguf":         {files, "q8-00001-of-00002.gguf", "q8-00002-of-00002.gguf"},
		"by its index": {mistral, "consolidated.safetensors.index.json left.safetensors", "right.safetensors"},
	} {
		t.Run(name, func(t *testing.T) {
			origin := newOrigin(t)
			origin.PutModel("m", c.files)
			n := serve(t, origin)
			for file := range strings.FieldsSeq(c.read) {
				check(t, compare(n.open("m/"+file), c.files[file], 0, min(c.files[file].Size, 8*MiB)))
			}
			n.awaitDisk("m")
			n.quiet()
			var total int64
			for file, content := range c.files {
				_, sent := origin.Sent("m/" + file)
				if strings.Contains(" config.json "+c.read+" "+c.rest+" ", " "+file+" ") {
					total += content.Size
				} else if sent > 0 && !strings.Contains(c.read, file) {
					t.Errorf("%d bytes of %s were fetched", sent, file)
				}
			}
			if m := n.model("m"); m.TotalBytes != total {
				t.Errorf("the model counts %d bytes; want %d", m.TotalBytes, total)
			}
		})
	}
}

func TestAnIndexAndThenAShardStartTheCheckpoint(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 64 * MiB, Shards: 3})
	origin.PutModel("m", files)
	n := serve(t, origin)
	n.mustRead("m/model.safetensors.index.json", files["model.safetensors.index.json"])
	n.quiet()
	if _, sent := origin.Sent("m/model-"); sent > 0 {
		t.Errorf("the index alone fetched %d bytes of weights", sent)
	}
	n.open("m/model-00001-of-00003.safetensors").Close()
	n.awaitDisk("m")
}

func TestShardsAtTheRootOfASourceLoadTogether(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 32 * MiB, Shards: 2})
	origin.PutModel("m", files)
	n := serve(t, origin, "--source", "s3://models/m")
	n.mustRead("model-00001-of-00002.safetensors", files["model-00001-of-00002.safetensors"])
	n.awaitDisk("model-00002-of-00002.safetensors")
}

func TestPrefetchOffFetchesOnlyWhatIsRead(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 64 * MiB, Shards: 2})
	origin.PutModel("m", files)
	n := serve(t, origin, "--prefetch", "off")
	for _, name := range []string{"model.safetensors.index.json", "model-00001-of-00002.safetensors"} {
		n.mustRead("m/"+name, files[name])
	}
	n.quiet()
	if _, sent := origin.Sent("m/model-00002"); sent > 0 || n.model("m").Tier != api.TierPartial {
		t.Errorf("%d bytes of the other shard were fetched", sent)
	}
}

func TestABadHeaderOnlyLosesThePrefetch(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	hostile := func(head string) synth.Content { return synth.Content{Head: []byte(head), Size: 9 * MiB} }
	files := synth.Model{
		"huge-00001-of-00002.safetensors":   hostile("\xff\xff\xff\xff\xff\xff\xff\x7f{"),
		"nested-00001-of-00002.safetensors": hostile("\x00\x00\x10\x00\x00\x00\x00\x00{\"__metadata__\":" + strings.Repeat("[", MiB)),
		"count-00001-of-00002.gguf":         hostile("GGUF\x03\x00\x00\x00" + strings.Repeat("\x7f", 16)),
		"lfs.safetensors":                   text("version https://git-lfs.github.com/spec/v1\n"),
		"tiny.safetensors":                  text("1234"),
	}
	origin.PutModel("m", files)
	origin.Put("m/huge-00002-of-00002.safetensors", weightsFile(9*MiB, 1))
	n := serve(t, origin)
	n.mustReadModel("m", files)
	n.quiet()
	if _, sent := origin.Sent("m/huge-00002"); sent > 0 || n.logged("header is bad") != len(files) {
		t.Errorf("%d bytes were prefetched, with %d warnings", sent, n.logged("header is bad"))
	}
	n.fails(1, []string{"inspect", n.path("m/lfs.safetensors")}, "lfs.safetensors", "Git LFS pointer")
}

// The time of this load is the benchmark's concern. Its cause would show here.
func TestMappedLoadingMakesFewRequests(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(256*MiB, 1)
	origin.SetShape(s3stub.Shape{FirstByte: 30 * time.Millisecond})
	origin.Put("m/w.safetensors", file)
	r := mapFile(t, serve(t, origin).path("m/w.safetensors"))
	r.do("tensors")
	r.mustTouch(file, 0, file.Size)
	if gets, sent := origin.Sent(""); gets >= 100 || sent > file.Size*105/100 {
		t.Errorf("%d GETs sent %d bytes for %d", gets, sent, file.Size)
	}
}

func procField(t testing.TB, pid int, name string) (n int64) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	check(t, err)
	_, rest, _ := strings.Cut(string(status), name+":")
	_, err = fmt.Sscan(rest, &n)
	check(t, err)
	return n
}

func TestManyOpenFilesShareOneBudget(t *testing.T) {
	origin, file := newOrigin(t), weightsFile(1<<30, 1)
	for i := range 501 {
		origin.Put(fmt.Sprintf("m%d/w.safetensors", i), file)
	}
	n := serve(t, origin, "--cache-size", "256MiB")
	for i := range 500 {
		check(t, compare(n.open(fmt.Sprintf("m%d/w.safetensors", i)), file, 0, 2*MiB))
	}
	check(t, compare(n.open("m500/w.safetensors"), file, 500*MiB, 16*MiB))
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", n.process.PID()))
	check(t, err)
	if len(descriptors) > 501+400 { // One a file, and connections and pipes for all of them together.
		t.Errorf("the daemon has %d descriptors", len(descriptors))
	}
	if kib := procField(t, n.process.PID(), "RssAnon"); kib > 256<<10 && !raceBuild {
		t.Errorf("the daemon has %d KiB of memory", kib)
	}
}
