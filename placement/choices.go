package placement

// What `stoke use` has chosen for the fleet, and how nodes have fared with their orders.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
	names "stoke.dev/stoke/internal/engine/model"
)

// chosen is the fleet's choices. Its list is replaced, never changed in place.
type chosen struct {
	set    choice.Set
	list   []api.Choice
	digest string
}

func (f *Fleet) mergeChoices(more []api.Choice) {
	news := f.chosen.set.Merge(more)
	if len(news) == 0 && f.chosen.digest != "" {
		return
	}
	f.chosen.list = f.chosen.set.List()
	f.chosen.digest = choice.Digest(f.chosen.list)
	for _, c := range news {
		if m := f.models[c.Model]; m != nil {
			f.elect(m)
		}
	}
}

// elect makes the chosen revision a model's current one, or else the one that a source showed last.
func (f *Fleet) elect(m *model) {
	if rev := f.find(m, f.chosen.set[m.name].Revision); rev != nil {
		m.current = rev
		return
	}
	for _, rev := range m.revisions {
		if m.current != nil && rev.confirmed.After(m.current.confirmed) {
			m.current = rev
		}
	}
}

// Choices gives the fleet's, which the caller must not change, and their digest.
func (f *Fleet) Choices() (list []api.Choice, digest string) { return f.chosen.list, f.chosen.digest }

// ErrNotHeld is Use's answer for a revision that no node has whole.
var ErrNotHeld = errors.New("no node has all of that revision; take one that `stoke ls --hints` lists, or prewarm it first")

// Use changes the fleet by a choice. Nodes learn of it from the answers to their reports.
func (f *Fleet) Use(req api.UseRequest, now time.Time) (api.Chosen, error) {
	given := f.expand(f.relative(req.Model))
	name, id := names.CutRevision(given)
	_, _, _, isShort := names.CutShortRevision(given)
	known := f.chosen.set[name]
	switch {
	case req.Latest && id != "":
		return api.Chosen{}, errors.New("latest follows the source, and the model names a revision; give one of the two")
	case req.Latest && f.models[name] == nil && known.Model == "":
		return api.Chosen{}, fmt.Errorf("no node knows a model %q; `stoke ls --hints` lists them", name)
	case !req.Latest && isShort:
		return api.Chosen{}, ErrNotHeld
	case !req.Latest && id == "" && isInRevision(given):
		return api.Chosen{}, fmt.Errorf("%q is a part of a model; leave that out, and each node takes the checkpoint that it uses", name)
	case !req.Latest && id == "":
		return api.Chosen{}, fmt.Errorf("%q names no revision; write it like MODEL@REVISION, with 8 to 40 of its digits", name)
	case !req.Latest && !f.isHeldWhole(f.find(f.models[name], id), now):
		return api.Chosen{}, ErrNotHeld
	case !req.Latest && known.Revision == "" && f.chosen.set.Held() >= choice.Max:
		return api.Chosen{}, fmt.Errorf("%d models are held at a revision, which is the limit; release one with --latest", choice.Max)
	}
	c := api.Choice{Model: strings.Clone(name), Revision: strings.Clone(id), At: max(now.UnixMicro(), known.At+1)}
	f.mergeChoices([]api.Choice{c})
	return api.Chosen{Choice: c, Task: choice.Task(c)}, nil
}

// isInRevision reports whether a name is of a file or folder in a MODEL@REVISION.
func isInRevision(name string) bool {
	for dir := names.Parent(name); dir != ""; dir = names.Parent(dir) {
		if _, id := names.CutRevision(dir); id != "" {
			return true
		}
	}
	return false
}

func (f *Fleet) isHeldWhole(rev *revision, now time.Time) bool {
	if rev == nil {
		return false
	}
	for n, h := range rev.holders.all() {
		if n.live(now) && h.tier >= disk && h.cached == h.total {
			return true
		}
	}
	return false
}

// expand gives a name with its revision in full, if just one that is known begins so.
func (f *Fleet) expand(given string) string {
	name, digits, rest, isShort := names.CutShortRevision(given)
	if !isShort || f.models[name] == nil {
		return given
	}
	isOther := func(rev *revision) bool { return !strings.HasPrefix(rev.id, digits) }
	matches := slices.DeleteFunc(slices.Clone(f.models[name].revisions), isOther)
	if len(matches) != 1 {
		return given
	}
	return name + "@" + matches[0].id + rest
}

// isTooOld reports whether a node's daemon knows no tasks, choices, or options of a pull.
func (n *node) isTooOld() bool { return n.ChoicesDigest == "" }

// Tasks gives every live node by name, and how it has fared with a task.
func (f *Fleet) Tasks(id string, now time.Time) []api.NodeTask {
	list := []api.NodeTask{}
	for _, n := range f.list {
		if !n.live(now) {
			continue
		}
		row := api.NodeTask{Node: n.Node, Draining: n.Draining, TooOld: n.isTooOld()}
		if i := slices.IndexFunc(n.tasks, func(t api.Task) bool { return t.ID == id }); i >= 0 {
			row.Task = n.tasks[i]
		}
		list = append(list, row)
	}
	slices.SortFunc(list, func(a, b api.NodeTask) int { return cmp.Compare(a.Node, b.Node) })
	return list
}
