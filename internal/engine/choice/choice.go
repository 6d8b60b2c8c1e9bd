// Package choice is the fleet's record of `stoke use`. Every node keeps all of it, and the hint service
// only passes it on. Two copies are merged by taking each model's later choice, so all end up the same.
package choice

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"

	"stoke.dev/stoke/api"
)

const (
	// Max is how many models may be held at a revision.
	Max = 1024
	// maxLifted is how many are remembered to follow their source again. Such a record beats
	// the old choice of a node that has been away.
	maxLifted = 1024
)

// A Set has each model's latest choice.
type Set map[string]api.Choice

func compare(a, b api.Choice) int {
	return cmp.Or(cmp.Compare(a.At, b.At), cmp.Compare(a.Revision, b.Revision), cmp.Compare(a.Model, b.Model))
}

// Merge gives the choices that were news.
func (s Set) Merge(more []api.Choice) (news []api.Choice) {
	for _, c := range more {
		if known, isKnown := s[c.Model]; !isKnown || compare(c, known) > 0 {
			s[c.Model] = c
			news = append(news, c)
		}
	}
	if len(news) > 0 {
		s.forgetOldestLifted()
	}
	return news
}

func (s Set) forgetOldestLifted() {
	lifted := slices.DeleteFunc(s.List(), func(c api.Choice) bool { return c.Revision != "" })
	for _, c := range lifted[:max(0, len(lifted)-maxLifted)] {
		delete(s, c.Model)
	}
}

// List gives the oldest first.
func (s Set) List() []api.Choice { return slices.SortedFunc(maps.Values(s), compare) }

// Held counts the models that are held at a revision.
func (s Set) Held() (count int) {
	for _, c := range s {
		if c.Revision != "" {
			count++
		}
	}
	return count
}

// Digest is the same for equal lists, and never empty.
func Digest(list []api.Choice) string {
	hash := fnv.New64a()
	for _, c := range list {
		fmt.Fprintf(hash, "%q%q%d", c.Model, c.Revision, c.At)
	}
	return strconv.FormatUint(hash.Sum64(), 16)
}

// Task gives the ID that nodes report their carrying out of a choice under.
func Task(c api.Choice) string { return "use-" + Digest([]api.Choice{c}) }
