package space

// Pins are the user's data, so they have a file of their own, pins.json, which
// no rebuild of an index touches:
//
//	{"pins": [{"model": "llama/3.1-8b"}, {"model": "qwen/gguf", "file": "q4.gguf"}]}

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A Pin protects one checkpoint from eviction.
type Pin struct {
	Model    string `json:"model"`
	Revision string `json:"revision,omitempty"` // Empty follows the current one.
	model.Choice
	Volume string `json:"volume,omitempty"` // Set if a CSI volume made it, and only that can release it.
	Listed string `json:"listed,omitempty"` // The same for an entry of --models.
	Use    bool   `json:"use,omitempty"`    // The same for `stoke use`.
	Loose  bool   `json:"loose,omitempty"`  // It keeps the revision's name, but no room for its bytes.

	Attach Attach `json:"attach,omitzero"` // Set if the volume has a socket.
}

// An Attach says whom a volume's socket serves.
type Attach struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"` // Of the model, as the volume gives it.
}

type pinsFile struct {
	Pins []Pin `json:"pins"`
}

// Path is MODEL, or MODEL@REVISION.
func (p Pin) Path() string {
	if p.Revision == "" {
		return p.Model
	}
	return p.Model + "@" + p.Revision
}

func readPins(path string) ([]Pin, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var file pinsFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	if err != nil {
		return nil, fmt.Errorf("read the pins in %s: %w; repair the file, or delete it to drop all pins", path, err)
	}
	kvfile.KeepRoom(path) // To unpin is the cure for a full disk.
	return file.Pins, nil
}

// Pins gives every pin. The caller must not change them.
func (m *Manager) Pins() []Pin {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pins
}

// Pinned gives the revision that a pin protects now, or nil if that is not known here.
func (m *Manager) Pinned(p Pin) *revision.Revision {
	if p.Revision == "" {
		return m.Revisions.Current(p.Model)
	}
	return m.Revisions.Get(p.Path())
}

// PinsOfModel gives the pins of all of a model's revisions. The caller must not change them.
func (m *Manager) PinsOfModel(name string) []Pin {
	m.mu.Lock()
	defer m.mu.Unlock()
	if state := m.models[name]; state != nil {
		return state.pins
	}
	return nil
}

func (m *Manager) pinsOfLocked(r *revision.Revision) (pins []Pin) {
	state := m.models[r.Name]
	if state == nil {
		return nil
	}
	for _, p := range state.pins {
		if m.Pinned(p) == r {
			pins = append(pins, p)
		}
	}
	return pins
}

// AddPin pins files of a revision, on disk first. It refuses a pin that the cache could not
// honour. A pin with Listed set replaces the last one of that entry.
func (m *Manager) AddPin(r *revision.Revision, files []model.File, p Pin) error {
	use := m.begin(r, &Use{kind: pinning})
	defer use.End()
	if !p.Loose {
		// The room is reserved while the disk syncs, so that no lock need be held for that long.
		wanted := m.footprints(r, files)
		if err := m.admit(demand{revision: r, wanted: wanted, forPin: true, granted: func() { m.ledger.reserve(wanted) }}); err != nil {
			return err
		}
		defer m.release(wanted)
		m.awaitRemovals(wanted)
	}
	use.Revision.NoteNamed(p.Choice)
	return m.changePins(func(pins []Pin) []Pin {
		if slices.Contains(pins, p) {
			return pins
		}
		pins = slices.DeleteFunc(pins, func(old Pin) bool { return p.Listed != "" && old.Listed == p.Listed })
		return append(pins, p)
	})
}

func (m *Manager) release(reserved footprints) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ledger.release(reserved)
}

// RemovePins drops the pins that match, on disk first, and reports whether there were any.
// match may call anything but AddPin and RemovePins.
func (m *Manager) RemovePins(match func(Pin) bool) (found bool, err error) {
	err = m.changePins(func(pins []Pin) []Pin {
		rest := slices.DeleteFunc(pins, match)
		found = len(rest) < len(pins)
		return rest
	})
	return found, err
}

// SetAttach changes the Attach of a volume's pin, on disk first.
func (m *Manager) SetAttach(volume string, attach Attach) error {
	return m.changePins(func(pins []Pin) []Pin {
		for i := range pins {
			if pins[i].Volume == volume {
				pins[i].Attach = attach
			}
		}
		return pins
	})
}

func (m *Manager) changePins(change func([]Pin) []Pin) error {
	m.writingPins.Lock()
	defer m.writingPins.Unlock()
	before := m.Pins()
	pins := change(append([]Pin{}, before...))
	if slices.Equal(pins, before) {
		return nil
	}
	if err := m.savePins(m.PinsFile, pinsFile{pins}); err != nil {
		return fmt.Errorf("save the pins: %w; check the disk under --cache-dir", err)
	}
	changed := changedModels(before, pins)
	m.mu.Lock()
	m.usePinsLocked(pins, changed)
	m.mu.Unlock()
	m.Changed()
	return nil
}

// changedModels gives the new pins of each model whose pins differ between two lists.
func changedModels(before, after []Pin) map[string][]Pin {
	was, is := byModel(before), byModel(after)
	for name, pins := range was {
		if slices.Equal(pins, is[name]) {
			delete(is, name)
		} else if is[name] == nil {
			is[name] = nil
		}
	}
	return is
}

func byModel(pins []Pin) map[string][]Pin {
	grouped := make(map[string][]Pin, len(pins))
	for _, p := range pins {
		grouped[p.Model] = append(grouped[p.Model], p)
	}
	return grouped
}

// usePinsLocked makes a list the pins in force.
func (m *Manager) usePinsLocked(all []Pin, changed map[string][]Pin) {
	m.pins = all
	for name, pins := range changed {
		m.modelLocked(name).pins = pins
		m.followLocked(name)
	}
}

// selectPinned finds the files of a model's pins before m.mu is taken, since that may take long.
// The revisions remember the answers.
func (m *Manager) selectPinned(name string) {
	for _, p := range m.PinsOfModel(name) {
		if r := m.Pinned(p); r != nil {
			r.Select(p.Choice)
		}
	}
}

// keepPinnedLocked reserves room for what a model's pins mean now.
func (m *Manager) keepPinnedLocked(name string) {
	state := m.modelLocked(name)
	var kept footprints
	for _, p := range state.pins {
		r := m.Pinned(p)
		if r == nil || p.Loose {
			continue
		}
		if kept == nil {
			kept = footprints{}
		}
		maps.Copy(kept, m.footprints(r, r.Select(p.Choice).Files))
	}
	m.ledger.reserve(kept)
	m.ledger.release(state.kept)
	state.kept = kept
}
