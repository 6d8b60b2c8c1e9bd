package revision

import "strings"

// OfBranches gives the revisions of the models NAME@BRANCH, which a Hub's repo has beside its main one.
func (g *Registry) OfBranches(name string) (list []*Revision) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	prefix := name + "@"
	g.names.AscendGreaterOrEqual(prefix, func(branch string) bool {
		if !strings.HasPrefix(branch, prefix) {
			return false
		}
		for _, r := range g.families[branch].Revisions {
			if r.Commit() != "" { // At any other source, it is only a folder with an odd name.
				list = append(list, r)
			}
		}
		return true
	})
	return list
}
