package store

// The node's record of `stoke use` and `stoke drain`. It is the user's data, in choices.json.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A standing is all that has been chosen. Once it is in force it never changes.
type standing struct {
	Fleet choice.Set `json:"fleet"`
	// Own has this node's choices, by model. One beats the fleet's until the fleet chooses again. "" follows the source.
	Own      map[string]string `json:"own"`
	Draining bool              `json:"draining,omitempty"`
}

// revisionOf is empty for a model that follows its source.
func (st *standing) revisionOf(name string) string {
	if own, hasOwn := st.Own[name]; hasOwn {
		return own
	}
	return st.Fleet[name].Revision
}

func (st *standing) models() []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(st.Own)), maps.Keys(st.Fleet)))))
}

func (st *standing) clone() *standing {
	next := &standing{Fleet: choice.Set{}, Own: map[string]string{}, Draining: st.Draining}
	maps.Copy(next.Fleet, st.Fleet)
	maps.Copy(next.Own, st.Own)
	return next
}

type choices struct {
	file     string
	changing sync.Mutex // Held to change them, for as long as the disk takes. No read needs it.
	now      atomic.Pointer[standing]
}

func (s *Store) readChoices(file string) error {
	st := &standing{}
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, st)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read the choices in %s: %w; repair the file, or delete it to have every model follow its source", file, err)
	}
	kvfile.KeepRoom(file)
	s.choices.file = file
	s.choices.now.Store(st)
	for _, name := range st.models() {
		s.revisions.Choose(name, st.revisionOf(name))
	}
	return nil
}

// changeChoices saves a change, and then puts it in force. With evenUnsaved, it does that even if the disk fails.
func (s *Store) changeChoices(change func(*standing), evenUnsaved bool) error {
	s.choices.changing.Lock()
	defer s.choices.changing.Unlock()
	before := s.choices.now.Load()
	next := before.clone()
	change(next)
	err := kvfile.ReplaceJSON(s.choices.file, next)
	if err != nil {
		err = fmt.Errorf("save the choices: %w; check the disk under --cache-dir", err)
	}
	if err != nil && !evenUnsaved {
		return err
	}
	s.choices.now.Store(next)
	for _, name := range slices.Concat(before.models(), next.models()) {
		if revision := next.revisionOf(name); revision != before.revisionOf(name) {
			s.revisions.Choose(name, revision)
			s.catalog.Expire(name, true)
			s.familyChanged(name)
		}
	}
	s.Notify()
	return err
}

// FleetChoices gives those that this node knows of, the oldest first.
func (s *Store) FleetChoices() []api.Choice { return s.choices.now.Load().Fleet.List() }

// ChosenModels gives those that are held at a revision here.
func (s *Store) ChosenModels() []string {
	st := s.choices.now.Load()
	return slices.DeleteFunc(st.models(), func(name string) bool { return st.revisionOf(name) == "" })
}

// AdoptChoices puts the fleet's in force, and gives those that were news. Each then needs Honour.
func (s *Store) AdoptChoices(fleet []api.Choice) (news []api.Choice, err error) {
	if len(s.choices.now.Load().clone().Fleet.Merge(fleet)) == 0 {
		return nil, nil
	}
	err = s.changeChoices(func(st *standing) {
		news = st.Fleet.Merge(fleet)
		for _, c := range news {
			delete(st.Own, c.Model)
		}
	}, true)
	return news, err
}

// IsDraining reports whether the node is out of placement.
func (s *Store) IsDraining() bool { return s.choices.now.Load().Draining }

// SetDraining lasts across restarts.
func (s *Store) SetDraining(on bool) error {
	return s.changeChoices(func(st *standing) { st.Draining = on }, false)
}
