package store

import (
	"context"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/space"
)

// HoldVolume binds a volume to a model's revision, keeps that from eviction until
// ReleaseVolume, across restarts too, and starts to fetch it. It returns the
// revision's path. A volume that is already bound keeps its revision.
// If attachFor is set, the volume has a socket for the pods of that namespace.
func (s *Store) HoldVolume(ctx context.Context, volume, name, attachFor string) (string, error) {
	var attach space.Attach
	if attachFor != "" {
		attach = space.Attach{Namespace: attachFor, Name: name}
	}
	if p, isBound := s.pinOfVolume(volume); isBound {
		shown, err := s.boundPath(p, name)
		if err != nil {
			return "", err
		}
		return shown, s.space.SetAttach(volume, attach) // A daemon that knew no sockets may have made the pin.
	}

	t, err := s.target(ctx, name, model.Choice{}, fresh)
	t.exact = true
	if err == nil {
		err = s.pin(t, space.Pin{Volume: volume, Attach: attach})
	}
	switch {
	case refusal.Is(err, refusal.Ambiguous), refusal.Is(err, refusal.NoSpace): // It can still be read.
		s.log.Warn("a volume's model is not prefetched, and is kept only while it is open", "volume", volume, "cause", err)
		err = s.pin(t, space.Pin{Volume: volume, Attach: attach, Loose: true})
	case err == nil && s.opts.Prefetch:
		s.Prefetch(t.revision.ExactPath(t.choice.File))
	}
	if err != nil {
		return "", err
	}
	return t.revision.Key(), nil
}

func (s *Store) pinOfVolume(volume string) (space.Pin, bool) {
	pins := s.space.Pins()
	if i := slices.IndexFunc(pins, func(p space.Pin) bool { return p.Volume == volume }); i >= 0 {
		return pins[i], true
	}
	return space.Pin{}, false
}

// Volumes gives the volumes that are bound, and whether each has a socket.
func (s *Store) Volumes() map[string]bool {
	volumes := map[string]bool{}
	for _, p := range s.space.Pins() {
		if p.Volume != "" {
			volumes[p.Volume] = p.Attach.Namespace != ""
		}
	}
	return volumes
}

// A Volume is what a volume's socket reaches.
type Volume struct {
	Model, Revision string
	Namespace       string

	name, file string // What the volume names, and the part of the tree that this is.
	isOneFile  bool
}

// Volume describes a volume that has a socket.
func (s *Store) Volume(volume string) (Volume, bool) {
	p, _ := s.pinOfVolume(volume)
	if p.Attach.Namespace == "" {
		return Volume{}, false
	}
	r := s.space.Pinned(p)
	return Volume{p.Model, p.Revision, p.Attach.Namespace, p.Attach.Name, p.File, r != nil && r.IsOneFile()}, true
}

// Exact gives the path under the mount of a name, at the volume's revision. A name is the
// volume's model or a part of it, or else begins with a dot and is a path in the volume.
// It is false for any other, and asks no source.
func (v Volume) Exact(name string) (string, bool) {
	root := v.Model + "@" + v.Revision
	for _, prefix := range []string{".", root, v.Model, v.name} {
		rest, hasPrefix := strings.CutPrefix(name+"/", prefix+"/")
		if !hasPrefix || slices.Contains(strings.Split(rest, "/"), "..") {
			continue
		}
		switch {
		case v.isOneFile:
			return root, true
		case rest == "":
			return path.Join(root, v.file), true
		}
		return path.Join(root, rest), true
	}
	return "", false
}

// boundPath gives what a volume shows already, unless that is another model than the name's.
func (s *Store) boundPath(p space.Pin, name string) (string, error) {
	place, isKnown := s.revisions.Recorded(name)
	if isKnown && (place.Revision.Name == p.Model || model.Inside(name, p.Model)) {
		return p.Path(), nil
	}
	return "", refusal.New(refusal.Conflict, "the volume already shows %s", p.Model)
}

// ReleaseVolume ends a volume's hold, if it has one.
func (s *Store) ReleaseVolume(volume string) error {
	_, err := s.space.RemovePins(func(p space.Pin) bool { return p.Volume == volume })
	return err
}
