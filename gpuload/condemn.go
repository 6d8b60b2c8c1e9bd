package gpuload

import "slices"

// Condemn withdraws the arenas that match, because the files that they came from were
// wrong. No later attach gets one. Those that are leased go when their last lease does.
func (m *Manager) Condemn(match func(Resident) bool) {
	var idle []*resident
	m.mu.Lock()
	for r := range m.leaving {
		r.Condemned = r.Condemned || match(r.Resident)
	}
	for _, r := range slices.Clone(m.residents) {
		if r.External || r.Condemned || !match(r.Resident) {
			continue
		}
		r.Condemned = true
		if r.Leases == 0 {
			m.unlistLocked(r)
			idle = append(idle, r)
		} else {
			m.opts.Log.Error("attached weights came from a damaged file; restart whatever is attached", "model", r.Model, "device", r.Device)
		}
	}
	m.mu.Unlock()
	for _, r := range idle {
		r.free()
	}
	m.opts.Changed()
}
