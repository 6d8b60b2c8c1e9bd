package hubserver

import (
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/origin"
)

func FuzzRequest(f *testing.F) {
	f.Add("/api/models/org/m/tree/refs%2Fpr%2F4/a%2Fb", "bytes=0-5", int64(3))
	f.Add("/gpt2/resolve/main/config.json", "bytes=-9", int64(100))
	f.Add("/%2E%2E/m/resolve/main/x", "bytes=7-", int64(0))
	f.Fuzz(func(t *testing.T, path, header string, size int64) {
		c, ok := parse(path)
		hasRepo := ok && c.verb != verbWhoami
		if hasRepo && (!fs.ValidPath(c.repo) || c.repo == ".") {
			t.Errorf("%q names the repo %q", path, c.repo)
		}
		size &= 1<<42 - 1
		off, end, partial := parseRange(header, size)
		isWhole := end-off == size
		if off < 0 || end > size || !partial && !isWhole {
			t.Errorf("%q of %d gave %d to %d", header, size, off, end)
		}
	})
}

func TestRoutes(t *testing.T) {
	for route, want := range map[string]call{
		"/api/models/gpt2":                     {verbInfo, "gpt2", "main", ""},
		"/api/models/org/tree":                 {verbInfo, "org/tree", "main", ""},
		"/api/models/gpt2/refs":                {verbRefs, "gpt2", "main", ""},
		"/api/models/org/refs/refs":            {verbRefs, "org/refs", "main", ""},
		"/api/models/org/refs/revision/main":   {verbInfo, "org/refs", "main", ""},
		"/api/models/gpt2/auth-check/write":    {verbAuthCheck, "gpt2", "main", "write"},
		"/api/models/org/m/paths-info/a%2Fb":   {verbPathsInfo, "org/m", "a/b", ""},
		"/org/resolve/resolve/main/resolve/xy": {verbResolve, "org/resolve", "main", "resolve/xy"},
		"/api/models/org/m/discussions":        {},
		"/api/models":                          {},
		"/v1/status":                           {},
	} {
		if got, _ := parse(route); got != want {
			t.Errorf("%s gave %q; want %q", route, got, want)
		}
	}
}

func filesNamed(paths ...string) (files []model.File) {
	for _, p := range slices.Sorted(slices.Values(paths)) {
		files = append(files, model.File{Path: p})
	}
	return files
}

func TestPagesHoldEachEntryOnce(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	folders := []string{"", "a", "a-", "a.b", "a0", "b"} // Either side of the slash, in the order of paths.
	pick := func() string { return folders[rng.IntN(len(folders))] }
	var paths []string
	all := map[string]bool{}
	for i := range 30_000 {
		p := path.Join(pick(), pick(), pick(), fmt.Sprint(pick(), "_", i))
		paths = append(paths, p)
		for ; p != ""; p = model.Parent(p) {
			all[p] = true
		}
	}
	files := filesNamed(paths...)
	for _, dir := range []string{"", "a", "a/a-"} {
		for _, recursive := range []bool{false, true} {
			want := slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(p string) bool {
				inside := dir == "" || strings.HasPrefix(p, dir+"/")
				return !inside || !recursive && model.Parent(p) != dir
			})
			l := listing{dir, model.Under(files, dir), recursive}
			var got []string
			for cursor := 0; cursor < len(l.files); {
				page, next := l.page(cursor)
				entries := slices.Collect(page)
				cursor = next
				if len(entries) > pageSize+3 {
					t.Fatalf("a page has %d entries", len(entries))
				}
				for _, e := range entries {
					got = append(got, e.Path)
				}
			}
			slices.Sort(got)
			if !slices.Equal(got, want) {
				t.Errorf("%q, recursive=%v: got %d entries; want %d", dir, recursive, len(got), len(want))
			}
		}
	}
}

func TestAFoldersNameStaysTextInALink(t *testing.T) {
	m := repo{Snapshot: store.Snapshot{Manifest: &catalog.Manifest{Revision: "r", Files: filesNamed("x")}}, id: "org/m"}
	r := httptest.NewRequest("GET", "http://127.0.0.1:1/", nil)
	r.Header.Set("X-Forwarded-Proto", "https")
	got := m.pageURL(r, listing{dir: "a>;\r\n?/%"}, 5).String()
	want := "https://127.0.0.1:1/api/models/org/m/tree/r/a%3E%3B%0D%0A%3F/%25?cursor=5&expand=false&recursive=false"
	if got != want {
		t.Errorf("got %s", got)
	}
}

func TestIDsCostLittleInALargeTree(t *testing.T) {
	for _, size := range []int64{10, 1 << 20} {
		files := []model.File{{Path: "config.json", Size: 5}, {Path: "model.safetensors", Size: 1 << 30}, {Path: "tiny.gguf", Size: 1}}
		for i := range 20_000 {
			files = append(files, model.File{Path: fmt.Sprint("z/", i), Size: size})
		}
		plan := planIDs(files)
		var fetched int64
		for _, f := range files {
			if plan[f.Path] == origin.GitBlob {
				fetched += f.Size
			}
		}
		if len(plan) > 2000 || fetched > 64<<20 {
			t.Errorf("the plan looks up %d files, and fetches %d bytes", len(plan), fetched)
		}
		if got := plan["config.json"] + "," + plan["model.safetensors"] + "," + plan["tiny.gguf"]; got != "git,sha256," {
			t.Errorf("got %s", got)
		}
	}
}

func TestLabels(t *testing.T) {
	const bert = `{"architectures": ["BertModel"]}`
	for _, c := range []struct{ file, card, config, want string }{
		{want: "{  []}"},
		{config: "not JSON", card: "---\n: [\n---\n", want: "{  []}"},
		{config: bert, want: "{feature-extraction transformers [transformers feature-extraction]}"},
		{config: `{"architectures": ["GPT2LMHeadModel"]}`, want: "{text-generation transformers [transformers text-generation]}"},
		{config: `{"architectures": ["T5ForConditionalGeneration"]}`, want: "{ transformers [transformers]}"},
		{
			config: `{"architectures": ["LlavaForConditionalGeneration"], "vision_config": {}}`,
			want:   "{image-text-to-text transformers [transformers image-text-to-text]}",
		},
		{file: "modules.json", config: bert, want: "{sentence-similarity sentence-transformers [sentence-transformers sentence-similarity]}"},
		{file: "model_index.json", want: "{ diffusers [diffusers]}"},
		{file: "adapter_config.json", want: "{ peft [peft]}"},
		{card: "\uFEFF---\r\npipeline_tag: a\r\nlibrary_name: b\r\ntags: c\r\n---\r\ntext", config: bert, want: "{a b [b a c]}"},
		{card: "---\npipeline_tag: [a]\ntags: [b, {c: d}, b]\nbase_model: [e, f]\n---", want: "{  [b base_model:e base_model:f]}"},
		{card: "---\n" + strings.Repeat("a: 1\n", 2000) + "x: &b c\ntags: *b\n---", want: "{  [c]}"},
		{card: "text\n---\npipeline_tag: a\n---\n", want: "{  []}"},
		{card: "---\npipeline_tag: a\n" + strings.Repeat("#\n", maxFrontMatter) + "---\n", want: "{  []}"},
	} {
		if got := fmt.Sprint(label(filesNamed(c.file), []byte(c.card), []byte(c.config))); got != c.want {
			t.Errorf("%q, %.80q and %s gave %s; want %s", c.file, c.card, c.config, got, c.want)
		}
	}
}
