package store

// Pins are the user's data, so they have a file of their own, pins.json, which
// no rebuild of an index touches:
//
//	{"pins": [{"model": "llama/3.1-8b"}, {"model": "qwen/gguf", "file": "q4.gguf"}]}

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A pin protects one checkpoint from eviction.
type pin struct {
	Model    string `json:"model"`
	Revision string `json:"revision,omitempty"` // Empty follows the current one.
	model.Choice
	Volume string `json:"volume,omitempty"` // Set if a CSI volume made it, and only that can release it.
	Listed string `json:"listed,omitempty"` // The same for an entry of --models.
	Loose  bool   `json:"loose,omitempty"`  // It keeps the revision's name, but no room for its bytes.
}

type pinsFile struct {
	Pins []pin `json:"pins"`
}

func (p pin) path() string {
	if p.Revision == "" {
		return p.Model
	}
	return p.Model + "@" + p.Revision
}

// pinnedEntry gives what p protects now, or nil. s.mu is held.
func (s *Store) pinnedEntry(p pin) *entry {
	if p.Revision == "" {
		return s.current[p.Model]
	}
	return s.entries[p.path()]
}

func (s *Store) pinsOf(e *entry) []pin {
	return slices.DeleteFunc(slices.Clone(s.pinsByModel[e.Name]), func(p pin) bool { return s.pinnedEntry(p) != e })
}

func (s *Store) loadPins() error {
	text, err := os.ReadFile(s.pinsFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var file pinsFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	if err != nil {
		return fmt.Errorf("read the pins in %s: %w; repair the file, or delete it to drop all pins", s.pinsFile, err)
	}
	s.usePins(file.Pins)
	kvfile.KeepRoom(s.pinsFile) // To unpin is the cure for a full disk.
	return nil
}

// findPinned lists pinned models whose record was lost, before any eviction
// could take their files for strays.
func (s *Store) findPinned() {
	ctx, cancel := context.WithTimeout(s.ctx, s.patience)
	defer cancel()
	for _, p := range s.pins {
		if s.pinnedEntry(p) == nil {
			if _, _, _, err := s.resolve(ctx, p.path(), catalog.ToTakeFolder); err != nil {
				s.log.Warn("cannot find a pinned model; its pin is kept", "model", p.path(), "cause", err)
			}
		}
	}
}

// setPins replaces the pins, on disk first. s.room is held.
func (s *Store) setPins(pins []pin) error {
	if err := kvfile.ReplaceJSON(s.pinsFile, pinsFile{append([]pin{}, pins...)}); err != nil {
		return fmt.Errorf("save the pins: %w; check the disk under --cache-dir", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usePins(pins)
	s.Notify()
	return nil
}

func (s *Store) dropPins(match func(pin) bool) error {
	s.room.Lock()
	defer s.room.Unlock()
	s.mu.Lock()
	pins := slices.DeleteFunc(slices.Clone(s.pins), match)
	changed := len(pins) < len(s.pins)
	s.mu.Unlock()
	if !changed {
		return nil
	}
	return s.setPins(pins)
}

// Pin protects the named checkpoint, or with all its whole folder, from eviction.
// It fetches no weights, and refuses a pin that the cache could not honour.
func (s *Store) Pin(ctx context.Context, name string, all bool) (Model, error) {
	t, err := s.target(ctx, name, model.Choice{All: all}, forced)
	if err != nil {
		return Model{}, err
	}
	if !t.exact {
		s.showLatest(t.e)
	}
	if err := s.pin(t, pin{}); err != nil {
		return Model{}, err
	}
	return s.describe(t.e, t.choice), nil
}

// pin completes p for t, and adds it.
func (s *Store) pin(t target, p pin) error {
	s.room.Lock()
	defer s.room.Unlock()
	if !p.Loose {
		if err := s.fits(t.e, t.files, true); err != nil {
			return err
		}
	}
	p.Model = t.e.Name
	p.Choice = t.choice
	if t.exact {
		p.Revision = t.e.Revision
	}
	s.mu.Lock()
	s.noteNamed(s.adopt(t.e), t.choice)
	pins := slices.Clone(s.pins)
	s.mu.Unlock()
	if pins = slices.DeleteFunc(pins, func(old pin) bool { return p.Listed != "" && old.Listed == p.Listed }); !slices.Contains(pins, p) {
		pins = append(pins, p)
	}
	if err := s.setPins(pins); err != nil {
		return err
	}
	return errors.Join(s.catalog.Flush(), s.saved.Flush())
}

// Unpin releases a model's pins, or only that of the checkpoint or revision
// named. It needs no source, and is no error where there is no pin.
func (s *Store) Unpin(ctx context.Context, name string) (Model, error) {
	e, rel, exact, findErr := s.known(ctx, name)
	s.room.Lock()
	defer s.room.Unlock()
	s.mu.Lock()
	pins := slices.DeleteFunc(slices.Clone(s.pins), func(p pin) bool {
		if p.Volume != "" {
			return false
		} else if p.Listed != "" {
			if e != nil && p.Model == e.Name {
				findErr = errListed(p)
			}
			return false
		}
		if p.Model == name || p.path() == name || model.Inside(name, p.Model) && model.Inside(path.Join(p.Model, p.File), name) {
			return true
		}
		return e != nil && p.Model == e.Name && (!exact || p.Revision == e.Revision) && e.isPinOf(p, rel)
	})
	changed := len(pins) < len(s.pins)
	findErr = cmp.Or(findErr, s.errPinnedAround(name))
	s.mu.Unlock()
	if changed {
		if err := s.setPins(pins); err != nil {
			return Model{}, err
		}
	} else if findErr != nil {
		return Model{}, findErr
	}
	if e == nil {
		return Model{Name: name}, nil
	}
	return s.describeSelected(e), nil
}

// errPinnedAround explains a pin of a larger model that keeps some of what a name means,
// or is nil. s.mu is held.
func (s *Store) errPinnedAround(name string) error {
	for _, p := range s.pins {
		rel, inside := strings.CutPrefix(name, p.Model+"/")
		e := s.pinnedEntry(p)
		if !inside || e == nil || p.Volume != "" || p.Listed != "" {
			continue
		}
		if slices.ContainsFunc(e.selection(p.Choice).Files, func(f model.File) bool { return model.Inside(f.Path, rel) }) {
			return &Refusal{Conflict, fmt.Sprintf("%s has no pin of its own, and is kept by that of %s; run `stoke unpin %[2]s`", name, p.path())}
		}
	}
	return nil
}

// isPinOf reports whether one of e's pins is for the file or folder rel. s.mu is held.
func (e *entry) isPinOf(p pin, rel string) bool {
	if rel == "" || p.File == rel {
		return true
	}
	pinned := e.selection(p.Choice)
	if _, isFile := model.Find(e.Files, rel); isFile {
		return pinned.Checkpoint.Has(rel) || len(e.arranged().Checkpoints) == 0
	}
	return slices.ContainsFunc(pinned.Checkpoint.Weights, func(f model.File) bool { return model.Inside(f.Path, rel) })
}
