package service

// The calls that list models, files and fetches. A tenant's caller sees only those that it may read.

import (
	"context"
	"math"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

const blockCells = 128

// Models describes one model, cached or not, or the cached ones under a folder. With no name
// it lists all that is on disk or in memory.
func (s *Service) Models(ctx context.Context, caller tenant.Caller, given string, withBlocks bool) (api.Models, error) {
	name, err := s.optionalName(ctx, caller, tenant.Reader, given)
	if err != nil {
		return api.Models{}, err
	}
	models, err := s.store.Describe(ctx, name)
	if err != nil {
		return api.Models{}, classify(err)
	}
	in := s.residency()
	if name == "" {
		models = append(models, in.besides(models)...)
	}
	models = readable(caller, models)
	rows := make([]api.Model, len(models))
	for i, m := range models {
		rows[i] = s.row(in, m)
		if withBlocks {
			rows[i].Blocks = digits(s.store.Coverage(m, blockCells))
		}
	}
	return api.Models{Models: rows}, nil
}

func readable(caller tenant.Caller, models []store.Model) []store.Model {
	return slices.DeleteFunc(models, func(m store.Model) bool { return !caller.May(tenant.Reader, m.Name) })
}

// digits keeps 0 for empty and 9 for full.
func digits(cells []float64) string {
	var out strings.Builder
	for _, full := range cells {
		out.WriteByte('0' + byte(math.Ceil(max(0, min(full*8.001-1e-6, 9)))))
	}
	return out.String()
}

// Files gives what a pull of the model would bring.
func (s *Service) Files(ctx context.Context, caller tenant.Caller, given string) (api.Files, error) {
	name, err := s.name(ctx, caller, tenant.Reader, given)
	if err != nil {
		return api.Files{}, err
	}
	c, err := s.store.Checkpoint(ctx, name)
	if err != nil {
		return api.Files{}, classify(err)
	}
	return api.Files{Model: s.describe(c.Model), Dir: c.Dir, Files: fileRows(c.Files, c.Weights)}, nil
}

// fileRows gives each file its role.
func fileRows(files, weights []model.File) (rows []api.File) {
	isWeights := map[string]bool{}
	for _, f := range weights {
		isWeights[f.Path] = true
	}
	for _, f := range files {
		row := api.File{Path: f.Path, Bytes: f.Size, Role: api.RoleOther}
		if isWeights[f.Path] {
			row.Role = api.RoleWeights
		} else if model.IsIndex(f.Path) {
			row.Role = api.RoleIndex
		}
		rows = append(rows, row)
	}
	return rows
}

// Fetches gives the latest ranges that were asked of the sources.
func (s *Service) Fetches(caller tenant.Caller) api.Fetches {
	out := api.Fetches{Fetches: []api.Fetch{}}
	for _, f := range s.store.Fetches() {
		if caller.May(tenant.Reader, f.Path) {
			out.Fetches = append(out.Fetches, api.Fetch{Path: f.Path, Offset: f.Offset, Bytes: f.Bytes, Start: f.Start, End: f.End})
		}
	}
	return out
}
