package store

// What pins and loads keep room for. Each is a reservation in the ledger. s.mu is held throughout.

import (
	"maps"
	"slices"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
)

// A pinHolder names the reservation of all the pins of one model. A load's is named by its entry.
type pinHolder string

func (s *Store) footprints(e *entry, files []model.File) map[cache.ID]int64 {
	sizes := make(map[cache.ID]int64, len(files))
	for _, f := range files {
		sizes[e.ids[f.Path]] = s.cache.Footprint(f.Size)
	}
	return sizes
}

// reserveFor keeps room for files while e is busy.
func (s *Store) reserveFor(e *entry, files []model.File) {
	maps.Copy(e.promised, s.footprints(e, files))
	s.ledger.Reserve(e, maps.Clone(e.promised))
}

// settleIfIdle lets go of what an idle entry was promised.
func (s *Store) settleIfIdle(e *entry) {
	if e.busy() {
		return
	}
	clear(e.planned)
	if len(e.promised) > 0 {
		clear(e.promised)
		s.ledger.Reserve(e, nil)
	}
}

// reservePins follows a change in a model's pins, or in what they mean.
func (s *Store) reservePins(name string) {
	kept := map[cache.ID]int64{}
	for _, p := range s.pinsByModel[name] {
		if e := s.pinnedEntry(p); e != nil && !p.Loose {
			maps.Copy(kept, s.footprints(e, e.selection(p.Choice).Files))
		}
	}
	s.ledger.Reserve(pinHolder(name), kept)
}

// usePins makes a list the pins in force.
func (s *Store) usePins(pins []pin) {
	before := s.pinsByModel
	s.pins = pins
	s.pinsByModel = map[string][]pin{}
	for _, p := range pins {
		s.pinsByModel[p.Model] = append(s.pinsByModel[p.Model], p)
	}
	for name, old := range before {
		if slices.Equal(old, s.pinsByModel[name]) {
			continue
		}
		s.reservePins(name)
		for _, p := range old {
			if e := s.pinnedEntry(p); e != nil {
				s.doubtful[e] = true
			}
		}
	}
	for name := range s.pinsByModel {
		if before[name] == nil {
			s.reservePins(name)
		}
	}
}
