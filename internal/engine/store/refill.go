package store

// refillAfterLostDisks fetches again what the pins lose with a disk. Other files come back when they are read.
func (s *Store) refillAfterLostDisks() {
	ctx := s.background.Context()
	for {
		select {
		case <-s.cache.DiskLost():
		case <-ctx.Done():
			return
		}
		s.Notify()
		for _, p := range s.space.Pins() {
			r := s.space.Pinned(p)
			if r == nil || p.Volume != "" || s.describe(r, p.Choice).Complete { // A volume keeps room, and fetches nothing.
				continue
			}
			err := s.pullWhole(ctx, target{revision: r, choice: p.Choice, files: r.Select(p.Choice).Files, exact: true})
			if err != nil && ctx.Err() == nil {
				s.log.Warn("could not fetch a pinned model again; reads will fetch what they need", "model", p.Path(), "cause", err)
			}
		}
	}
}
