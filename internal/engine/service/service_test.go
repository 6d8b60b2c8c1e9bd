package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
	"stoke.dev/stoke/internal/origin/file"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/prefetch"
)

var (
	teamA     = &tenant.Tenant{Name: "a", Prefixes: []string{"a"}}
	teamB     = &tenant.Tenant{Name: "b", Prefixes: []string{"b"}}
	operator  = tenant.Caller{{Role: tenant.Operator}}
	operatorA = tenant.Caller{{Tenant: teamA, Role: tenant.Operator}}
)

// standIn is the parts of a daemon around the store and the service.
type standIn struct{}

func (standIn) Mount() api.MountStatus      { return api.MountStatus{Path: "/models", Mode: api.ModeFUSE} }
func (standIn) Status() api.Status          { return api.Status{Sources: []api.Source{{URL: "file:///"}}} }
func (standIn) Report() api.Report          { return api.Report{} }
func (standIn) Fetched(string, int64, bool) {}
func (standIn) Started(string)              {}
func (standIn) ColdStarted(time.Duration)   {}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, kind Kind, words string) {
	t.Helper()
	if e, ok := errors.AsType[*Error](err); !ok || e.Kind != kind || !strings.Contains(e.Text, words) {
		t.Errorf("got %#v; want kind %d with %q", err, kind, words)
	}
}

// newService gives a service over a real store, whose source has the models a/m and b/m.
func newService(t *testing.T, tenants ...*tenant.Tenant) *Service {
	source := t.TempDir()
	for i, name := range []string{"a/m", "b/m"} {
		weights, err := io.ReadAll(synth.Safetensors([]synth.Tensor{{Name: "w", Shape: []int64{64, 64}}}, uint64(i)).Reader())
		check(t, err)
		path := filepath.Join(source, name, "model.safetensors")
		check(t, os.MkdirAll(filepath.Dir(path), 0o700))
		check(t, os.WriteFile(path, weights, 0o600))
	}
	dir := t.TempDir()
	log := slog.New(slog.DiscardHandler)
	blobs, err := cache.Open(dir, cache.Options{Limit: func(int64) int64 { return 64 << 20 }, Log: log})
	check(t, err)
	roots := []catalog.Root{{Source: file.New(source, log)}}
	names, err := catalog.Open(catalog.Options{Roots: roots, TTL: time.Hour, Patience: time.Minute, File: dir + "/catalog.db", Log: log})
	check(t, err)
	queue := prefetch.New(prefetch.Options{})
	table := &tenant.Table{Tenants: tenants}
	current := func() *tenant.Table { return table }
	models, err := store.Open(store.Options{
		Dir: dir, Cache: blobs, Catalog: names, Queue: queue, Tenants: current, Observer: standIn{}, Log: log,
	})
	check(t, err)
	ledger, err := usage.Open(dir+"/usage", log)
	check(t, err)
	t.Cleanup(func() {
		check(t, models.Close())
		queue.Close()
		check(t, errors.Join(names.Close(), blobs.Close()))
	})
	return New(Options{
		Daemon: standIn{}, Store: models, Ledger: ledger, Tenants: current, Mounts: []string{"/models"},
		NoGPUs: errors.New("no GPU in this test"), HostBudget: 1 << 30, Log: log,
	})
}

func pull(ctx context.Context, s *Service, name string, to api.Tier) (Pulled, error) {
	return s.Pull(ctx, operator, api.PullRequest{ModelRequest: api.ModelRequest{Model: name, To: to}}, func(api.PullEvent) {})
}

// tiers gives the tier of each model in a list and in a report, which must agree.
func tiers(t *testing.T, s *Service) string {
	t.Helper()
	models, err := s.Models(t.Context(), operator, "", false)
	check(t, err)
	listed, reported := map[string]api.Tier{}, map[string]api.Tier{}
	for m := range models {
		listed[m.Model] = m.Tier
	}
	for _, h := range s.Holdings().Models {
		if h.Tier != api.TierNone {
			reported[h.Model] = h.Tier
		}
	}
	if fmt.Sprint(listed) != fmt.Sprint(reported) {
		t.Errorf("the list has %v, and the report %v", listed, reported)
	}
	return fmt.Sprint(listed)
}

func TestEachSpellingOfANameGivesItsPath(t *testing.T) {
	s := &Service{opts: Options{Mounts: []string{"/models", "/real/models"}}}
	for _, given := range []string{"a/m", "a//m/", "./a/m", "/models/a/m", "/real/models/a/m/"} {
		if name, err := s.path(given); name != "a/m" || err != nil {
			t.Errorf("%q gives %q, %v", given, name, err)
		}
	}
	for given, words := range map[string]string{"": "no model", "/models": "no model", "a/../b": `".."`, "/modelsx/a": "not under"} {
		_, err := s.path(given)
		refused(t, err, Invalid, words)
	}
}

func TestATenantSeesAndChangesOnlyItsOwn(t *testing.T) {
	s, ctx := newService(t, teamA, teamB), t.Context()
	for _, name := range []string{"a/m", "b/m"} {
		_, err := pull(ctx, s, name, api.TierMemory)
		check(t, err)
	}
	for _, name := range []string{"b/m", "b/absent"} { // The same answer, so that it does not learn what exists.
		_, err := s.Pin(ctx, operatorA, api.ModelRequest{Model: name})
		refused(t, err, Forbidden, "may not change "+name)
	}
	_, err := s.Pin(ctx, operatorA, api.ModelRequest{Model: "a/absent"})
	refused(t, err, NotFound, "a/absent")
	_, err = s.Verify(ctx, operatorA, api.ModelRequest{})
	refused(t, err, Forbidden, "every model")
	_, err = s.HoldVolume(ctx, "v", "strangers", "a/m", false)
	refused(t, err, Forbidden, "strangers")

	status, err := s.Status(ctx, operatorA)
	check(t, err)
	if status.Cache.Models != 1 || len(status.Residents) != 1 || status.Residents[0].Model != "a/m" || len(status.Sources) != 0 {
		t.Errorf("the tenant sees %+v", status)
	}
}

func TestAnEvictionTakesDiskAndMemoryTogetherOrNeither(t *testing.T) {
	s, ctx := newService(t), t.Context()
	_, err := pull(ctx, s, "a/m", api.TierDisk)
	check(t, err)
	lease, err := s.Attach(ctx, operator, api.ResidentRequest{Model: "a/m", Device: api.DeviceHost})
	check(t, err)
	_, err = s.Evict(ctx, operator, api.ModelRequest{Model: "a/m"})
	refused(t, err, Conflict, "a process is attached")
	if got := tiers(t, s); got != "map[a/m:memory]" {
		t.Errorf("after a refusal, the tiers are %s", got)
	}
	lease.Release()
	_, err = s.Evict(ctx, operator, api.ModelRequest{Model: "a/m"})
	check(t, err)
	if got := tiers(t, s); got != "map[]" {
		t.Errorf("after an eviction, the tiers are %s", got)
	}
}

func TestAModelInMemoryOutlastsItsFilesUntilItIsCondemned(t *testing.T) {
	s, ctx := newService(t), t.Context()
	pulled, err := pull(ctx, s, "a/m", api.TierMemory)
	check(t, err)
	_, _, err = s.store.Evict(ctx, "a/m") // As when the cache makes room.
	check(t, err)
	if got := tiers(t, s); got != "map[a/m:memory]" {
		t.Errorf("without its files, the tiers are %s", got)
	}
	s.condemn("a/m", pulled.Revision)
	if got := tiers(t, s); got != "map[]" {
		t.Errorf("once it is condemned, the tiers are %s", got)
	}
}

func TestTheGenerationAndTheStatusFollowEachChange(t *testing.T) {
	s, ctx := newService(t), t.Context()
	named := api.ModelRequest{Model: "a/m"}
	resident := api.ResidentRequest{Model: "a/m", Device: api.DeviceHost}
	for _, step := range []struct {
		name           string
		take           func() (any, error)
		models, pinned int
	}{
		{"pull", func() (any, error) { return pull(ctx, s, "a/m", api.TierDisk) }, 1, 0},
		{"pin", func() (any, error) { return s.Pin(ctx, operator, named) }, 1, 1},
		{"load", func() (any, error) { return s.Load(ctx, operator, resident) }, 1, 1},
		{"unload", func() (any, error) { return s.Unload(ctx, operator, resident) }, 1, 1},
		{"unpin", func() (any, error) { return s.Unpin(ctx, operator, named) }, 1, 0},
		{"evict", func() (any, error) { return s.Evict(ctx, operator, named) }, 0, 0},
	} {
		s.Figures()
		before := s.Generation()
		_, err := step.take()
		check(t, err)
		if s.Generation() == before {
			t.Errorf("the %s leaves the generation as it was", step.name)
		}
		if got := s.Figures(); got.Cache.Models != step.models || got.Cache.Pinned != step.pinned || len(got.Transfers) > 0 {
			t.Errorf("after the %s, the cache is %+v, with the transfers %+v", step.name, got.Cache, got.Transfers)
		}
	}
}

func TestAnIdleNodeSumsItsModelsOnce(t *testing.T) {
	s, ctx := newService(t), t.Context()
	_, err := s.Pin(ctx, operator, api.ModelRequest{Model: "a/m"})
	check(t, err)
	generation := s.Generation()
	first := s.summary(0)
	s.Figures()
	if s.Generation() == generation && s.summary(0) != first {
		t.Error("a scrape has listed the models again")
	}
	for folder, models := range map[string]int64{"": 1, "a": 1, "a/m": 0, "b": 0} {
		if got := s.listCost(folder); got != models*modelCost {
			t.Errorf("a list of %q costs %d", folder, got)
		}
	}
}

func TestATierGoesByWeightsAndCopiesNothing(t *testing.T) {
	on := func(device, revision, checkpoint string) gpuload.Resident {
		return gpuload.Resident{Key: gpuload.Key{Model: "m", Revision: revision, Checkpoint: checkpoint}, Device: device}
	}
	loading, carried := on("GPU-0", "r", "c"), on(gpuload.Host, "old", "c")
	loading.Loading = true
	carried.Content = "digest"
	m := store.Model{Name: "m", Revision: "r", Checkpoint: "c", Digest: "digest", Complete: true}
	for want, residents := range map[api.Tier][]gpuload.Resident{
		api.TierDisk:   {loading, on("GPU-0", "old", "c"), on("GPU-0", "r", "other")},
		api.TierMemory: {carried},
		api.TierGPU:    {on("GPU-0", "r", ""), carried},
	} {
		in := residencyOf(residents)
		if got := in.tierOf(m); got != want {
			t.Errorf("with %+v, the tier is %s; want %s", residents, got, want)
		}
		if allocations := testing.AllocsPerRun(10, func() { in.tierOf(m) }); allocations > 0 {
			t.Errorf("a row's tier takes %v allocations", allocations)
		}
	}
}

func (standIn) Registered() error { return nil }
