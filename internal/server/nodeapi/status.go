package nodeapi

// The routes that report. A tenant's caller sees only the models that it may read.

import (
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

const blockCells = 128

func (s *Server) wire(m store.Model) api.Model {
	return api.Model{
		Model: m.Name, Revision: m.Revision, Tier: s.tierOf(m), TotalBytes: m.TotalBytes, CachedBytes: m.CachedBytes, Pinned: m.Pinned,
		Checkpoint: m.Checkpoint, Volumes: m.Volumes, OpenFiles: m.OpenFiles, Fetching: m.Fetching, Outdated: m.Outdated, LastUsed: m.LastUsed,
		Tenant: shown(s.Guard.Tenants().Owner(m.Name).Name), Missing: m.Missing,
	}
}

// shown leaves the default tenant out.
func shown(name string) string {
	if name == tenant.Default.Name {
		return ""
	}
	return name
}

func (s *Server) ready(w http.ResponseWriter, r *http.Request) {
	if mount := s.Status().Mount; mount.Keeper != "" && mount.Mode == api.ModeNone {
		httpjson.Reply(w, nil, httpjson.Errorf(http.StatusServiceUnavailable, "%s", mount.Reason))
	} else {
		httpjson.OK(w, r)
	}
}

func (s *Server) status(caller tenant.Caller) api.Status {
	status, a := s.Status(), s.Store.Activity()
	status.Activity = api.Activity{
		Opens: map[api.Tier]int64{
			api.TierGPU: s.gpuAttaches.Load(), api.TierMemory: s.hostAttaches.Load(), api.TierDisk: a.CompleteOpens, api.TierPartial: a.PartialOpens, api.TierNone: a.EmptyOpens,
		},
		BlockedSeconds: a.Blocked.Seconds(), ReadErrors: a.ReadErrors, Evictions: a.Evictions, EvictedBytes: a.EvictedBytes,
		ScrubbedBytes: a.ScrubbedBytes, DamagedBytes: a.DamagedBytes, ChecksumFailures: a.ChecksumFailures,
	}
	status.Transfers, status.Residents = []api.Model{}, wireResidents(caller, s.Memory.Residents())
	for _, m := range readable(caller, s.Store.Models()) {
		if status.Cache.Models++; m.Pinned {
			status.Cache.Pinned++
		}
		if m.Fetching {
			status.Transfers = append(status.Transfers, s.wire(m))
		}
	}
	if !caller.Everywhere(tenant.Reader) {
		status.Sources, status.Hints = []api.Source{}, nil
		for i, g := range status.GPUs {
			status.GPUs[i].PIDs, status.GPUs[i].Resident = nil, slices.DeleteFunc(g.Resident, func(name string) bool { return !caller.May(tenant.Reader, name) })
		}
	}
	return status
}

func readable(caller tenant.Caller, models []store.Model) []store.Model {
	return slices.DeleteFunc(models, func(m store.Model) bool { return !caller.May(tenant.Reader, m.Name) })
}

func (s *Server) models(r *http.Request) (api.Models, error) {
	out := api.Models{Models: []api.Model{}}
	name, err := s.name(r.Context(), tenant.Reader, r.URL.Query().Get("model"), false)
	if err != nil {
		return out, err
	}
	models, err := s.Store.Describe(r.Context(), name)
	if name == "" {
		models = s.withResidents(models)
	}
	for _, m := range readable(access.Caller(r.Context()), models) {
		model := s.wire(m)
		if r.URL.Query().Get("blocks") == "true" {
			model.Blocks = digits(s.Store.Coverage(m, blockCells))
		}
		out.Models = append(out.Models, model)
	}
	return out, translate(err)
}

// digits keeps 0 for empty and 9 for full.
func digits(cells []float64) string {
	var out strings.Builder
	for _, full := range cells {
		out.WriteByte('0' + byte(math.Ceil(max(0, min(full*8.001-1e-6, 9)))))
	}
	return out.String()
}

func (s *Server) usage(r *http.Request) (api.Usage, error) {
	query := r.URL.Query()
	req := api.UsageRequest{Since: query.Get("since"), Until: query.Get("until"), Daily: query.Get("daily") == "true"}
	for _, day := range []string{req.Since, req.Until} {
		if _, err := time.Parse(time.DateOnly, day); day != "" && err != nil {
			return api.Usage{}, httpjson.Errorf(http.StatusBadRequest, "%.40q is not a day; write it like 2026-12-25", day)
		}
	}
	var names []string
	for _, t := range s.Guard.Tenants().Tenants {
		names = append(names, t.Name)
	}
	_ = s.Ledger.Save() // What is reported is never lost in a crash. The meter reports a failure.
	out := s.Ledger.Report(req, names, func(name string) bool { return access.Caller(r.Context()).In(tenant.Reader, name) })
	out.Node = s.Status().Node
	return out, nil
}
