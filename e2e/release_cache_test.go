package e2e

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestACacheThatAReleaseFilledOpensOffline(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		origin, hub := newOrigin(t), hubstub.Start(t)
		n := hubNode(t, hub, "--source", "s3=s3://"+s3stub.Bucket, "--source", "hub=hf://", "--s3-endpoint", origin.URL,
			"--prefetch", "off", "--metadata-ttl", "0")
		n.startAs(commit)
		n.binary = releasedStoke(t, commit)
		whole := fillFromS3(n, origin)
		maps.Copy(whole, fillFromHub(n, hub))
		part := synth.Noise(32*MiB, 9)
		origin.Put("part/model.bin", part)
		hub.Commit("org/part", "main", synth.Model{"model.bin": part})
		partial := []string{"s3/part/model.bin", "hub/org/part/model.bin"}
		for _, name := range partial {
			f := n.open(name)
			check(t, compare(f, part, 0, MiB))
			check(t, f.Close())
		}
		n.quiet()
		models, used := n.holdings(), n.usage()
		checkMix(t, models, used)
		n.stop()

		origin.Close()
		hub.Set(hubstub.Settings{Hub: dropConnection, Files: dropConnection})
		n.binary = ""
		for _, state := range []string{"as the release left it", "as today's daemon left it"} {
			n.start("--read-timeout", "2s")
			gotModels, gotUse := n.holdings(), n.usage()
			if !slices.Equal(gotModels, models) {
				t.Errorf("%s, the cache has\n%+v; want\n%+v", state, gotModels, models)
			}
			if gotUse.FetchedBytes != used.FetchedBytes || gotUse.Starts < used.Starts {
				t.Errorf("%s, the usage is %+v; want %+v", state, gotUse, used)
			}
			for name, files := range whole {
				n.mustReadModel(name, files)
			}
			for _, name := range partial {
				f := n.open(name)
				check(t, compare(f, part, 0, MiB))
				check(t, f.Close())
			}
			n.run("verify")
			if n.logged("damaged") > 0 {
				t.Errorf("%s, the daemon found damage", state)
			}
			n.stop()
		}
	})
}

func dropConnection(http.ResponseWriter, *http.Request, http.Handler) bool {
	panic(http.ErrAbortHandler)
}

// fillFromS3 caches whole models, and gives each name under the mount that must go on opening.
func fillFromS3(n *node, origin *s3stub.Server) map[string]synth.Model {
	first, second, unpinned := twoShards(2*MiB, 1), twoShards(2*MiB, 2), twoShards(2*MiB, 3)
	origin.PutModel("pinned", first)
	n.run("pull", "s3/pinned")
	replaced := "s3/pinned@" + n.model("s3/pinned").Revision
	n.run("pin", replaced)

	origin.PutModel("pinned", second)
	var current api.Model
	n.runJSON(&current, "pull", "s3/pinned", "--pin")

	origin.PutModel("read", unpinned)
	n.mustReadModel("s3/read", unpinned)
	return map[string]synth.Model{replaced: first, "s3/pinned": second, "s3/pinned@" + current.Revision: second, "s3/read": unpinned}
}

// fillFromHub is fillFromS3 for a branch, a tag and a commit.
func fillFromHub(n *node, hub *hubstub.Hub) map[string]synth.Model {
	earlier, tagged, latest := twoShards(2*MiB, 4), twoShards(2*MiB, 5), twoShards(2*MiB, 6)
	byCommit := "hub/org/m@" + hub.Commit("org/m", "main", earlier)
	hub.Commit("org/m", "v1", tagged)
	hub.Commit("org/m", "main", latest)
	n.run("pull", byCommit, "--pin")
	n.run("pull", "hub/org/m@v1", "--pin")
	var current api.Model
	n.runJSON(&current, "pull", "hub/org/m", "--pin")
	return map[string]synth.Model{byCommit: earlier, "hub/org/m@v1": tagged, "hub/org/m": latest, "hub/org/m@" + current.Revision: latest}
}

// A holding is what an upgrade must keep of a model.
type holding struct {
	model, revision string
	tier            api.Tier
	cached, total   int64
	pinned          bool
}

// holdings are in the order of their names and revisions.
func (n *node) holdings() (all []holding) {
	var list api.Models
	n.runJSON(&list, "ls")
	for _, m := range list.Models {
		all = append(all, holding{m.Model, m.Revision, m.Tier, m.CachedBytes, m.TotalBytes, m.Pinned})
	}
	slices.SortFunc(all, func(a, b holding) int { return strings.Compare(a.model+"@"+a.revision, b.model+"@"+b.revision) })
	return all
}

// usage is that of a node with no tenants.
func (n *node) usage() api.TenantUsage {
	n.t.Helper()
	var used api.Usage
	n.runJSON(&used, "usage")
	if len(used.Tenants) != 1 {
		n.t.Fatalf("the usage is %+v; want one tenant's", used)
	}
	return used.Tenants[0]
}

// checkMix makes sure that the release made each kind of state that the test is about.
func checkMix(t *testing.T, models []holding, used api.TenantUsage) {
	t.Helper()
	var pinned, partial int
	for _, m := range models {
		if m.pinned {
			pinned++
		}
		if m.tier == api.TierPartial {
			partial++
		}
	}
	if len(models) != 8 || pinned != 5 || partial != 2 {
		t.Fatalf("the release cached %+v; want 8 models, 5 of them pinned and 2 partial", models)
	}
	if used.FetchedBytes == 0 || used.Starts == 0 {
		t.Fatalf("the release recorded the usage %+v; want bytes and starts", used)
	}
}
