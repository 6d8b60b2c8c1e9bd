package service

// The calls that list models, files and fetches. A tenant's caller sees only those that it may read.
// A list may be long, so its rows are made as they are taken.

import (
	"context"
	"iter"
	"math"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

const blockCells = 128

// rowsOf yields the row of each item.
func rowsOf[Item, Row any](items []Item, row func(Item) Row) iter.Seq[Row] {
	return func(yield func(Row) bool) {
		for _, item := range items {
			if !yield(row(item)) {
				return
			}
		}
	}
}

// Models describes one model, cached or not, or the cached ones under a folder. With no name
// it lists all that is on disk or in memory.
func (s *Service) Models(ctx context.Context, caller tenant.Caller, given string, withBlocks bool) (iter.Seq[api.Model], error) {
	name, err := s.optionalName(ctx, caller, tenant.Reader, given)
	if err != nil {
		return nil, err
	}
	reserve := s.opts.ReserveList
	if name != "" { // The store may ask the source about it.
		reserve = s.opts.ReserveWork
	}
	if err := reserve.take(ctx, s.listCost(name)); err != nil {
		return nil, err
	}
	models, err := s.store.Describe(ctx, name)
	if err != nil {
		return nil, classify(err)
	}
	in := s.residency()
	if name == "" {
		models = append(models, in.besides(models)...)
	}
	return rowsOf(readable(caller, models), func(m store.Model) api.Model {
		row := s.row(in, m)
		if withBlocks {
			row.Blocks = digits(s.store.Coverage(m, blockCells))
		}
		return row
	}), nil
}

func readable(caller tenant.Caller, models []store.Model) []store.Model {
	return slices.DeleteFunc(models, func(m store.Model) bool { return !caller.May(tenant.Reader, m.Name) })
}

// digits keeps 0 for empty and 9 for full.
func digits(cells []float64) string {
	var out strings.Builder
	out.Grow(len(cells))
	for _, full := range cells {
		out.WriteByte('0' + byte(math.Ceil(max(0, min(full*8.001-1e-6, 9)))))
	}
	return out.String()
}

// Files is an api.Files whose rows are still to be made.
type Files struct {
	Model api.Model
	Dir   string
	Rows  iter.Seq[api.File]
}

// Files gives what a pull of the model would bring.
func (s *Service) Files(ctx context.Context, caller tenant.Caller, given string) (Files, error) {
	name, err := s.name(ctx, caller, tenant.Reader, given)
	if err != nil {
		return Files{}, err
	}
	c, err := s.store.Checkpoint(ctx, name)
	if err != nil {
		return Files{}, classify(err)
	}
	if err := s.opts.ReserveList.take(ctx, fileCost*int64(len(c.Weights))); err != nil {
		return Files{}, err
	}
	return Files{s.describe(c.Model), c.Dir, fileRows(c.Files, c.Weights)}, nil
}

// fileRows gives each file its role.
func fileRows(files, weights []model.File) iter.Seq[api.File] {
	isWeights := make(map[string]bool, len(weights))
	for _, f := range weights {
		isWeights[f.Path] = true
	}
	return rowsOf(files, func(f model.File) api.File {
		row := api.File{Path: f.Path, Bytes: f.Size, Role: api.RoleOther}
		if isWeights[f.Path] {
			row.Role = api.RoleWeights
		} else if model.IsIndex(f.Path) {
			row.Role = api.RoleIndex
		}
		return row
	})
}

// Fetches gives the latest ranges that were asked of the sources.
func (s *Service) Fetches(ctx context.Context, caller tenant.Caller) (iter.Seq[api.Fetch], error) {
	if err := s.opts.ReserveList.take(ctx, fetchesCost); err != nil {
		return nil, err
	}
	fetches := slices.DeleteFunc(s.store.Fetches(), func(f object.Fetch) bool { return !caller.May(tenant.Reader, f.Path) })
	return rowsOf(fetches, func(f object.Fetch) api.Fetch {
		return api.Fetch{Path: f.Path, Offset: f.Offset, Bytes: f.Bytes, Start: f.Start, End: f.End}
	}), nil
}

// Contents lists all that takes room in the cache. A tenant sees the models that it may read, and its own start caches.
func (s *Service) Contents(ctx context.Context, caller tenant.Caller) (api.Contents, error) {
	if err := s.opts.ReserveList.take(ctx, 4*s.listCost("")); err != nil {
		return api.Contents{}, err
	}
	stored := s.store.Contents()
	in := s.residency()
	out := api.Contents{Models: []api.StoredModel{}, StartCaches: []api.StoredStartCache{}}
	for _, m := range stored.Models {
		if caller.May(tenant.Reader, m.Name) {
			out.Models = append(out.Models, api.StoredModel{Model: s.row(in, m.Model), DiskBytes: m.DiskBytes})
		}
	}
	for _, c := range stored.StartCaches {
		if caller.In(tenant.Reader, c.Tenant) {
			out.StartCaches = append(out.StartCaches, c)
		}
	}
	if caller.Everywhere(tenant.Reader) {
		out.OtherBytes = stored.OtherBytes
	}
	return out, nil
}
