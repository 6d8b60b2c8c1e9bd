package gpuload

import (
	"cmp"
	"context"
	"slices"

	"stoke.dev/stoke/internal/util/units"
)

// allocate makes room for r's table within its tier's budget, and gives r its arena.
// A GPU's first arena makes a context, which is slow, so that is done without m.room.
func (m *Manager) allocate(r *resident) error {
	m.room.Lock()
	err := m.reserveLocked(r)
	m.room.Unlock()
	if err != nil {
		return err
	}
	return m.makeArena(r)
}

// reserveLocked evicts what must go, and counts r against the budget. It needs m.room, and not m.mu.
func (m *Manager) reserveLocked(r *resident) error {
	need := max(r.table.size, alignment)
	m.mu.Lock()
	victims, err := m.victimsLocked(r, r.tier, need)
	if err == nil {
		r.Bytes = need
	}
	m.mu.Unlock()
	if err != nil {
		return err
	}
	m.demoteLocked(victims)
	return nil
}

func (m *Manager) makeArena(r *resident) error {
	a, err := r.tier.alloc(r.Bytes)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r.arena = a
	return nil
}

func (m *Manager) quota(tenant string, t *tier) int64 {
	if t == m.host || m.opts.GPUQuota == nil {
		return 0
	}
	return m.opts.GPUQuota(tenant)
}

// tallyLocked sums the arenas that counts accepts. idle lists those that may be evicted,
// and held is the bytes of the others: those that are leased, or that spared accepts.
func (m *Manager) tallyLocked(counts, spared func(*resident) bool) (idle []*resident, used, held int64) {
	counted := map[Key]bool{} // Clients that outlived a daemon each declare the arena that they share.
	for _, r := range m.residents {
		if !counts(r) || r.External && counted[r.Key] {
			continue
		}
		used += r.Bytes
		if r.Leases == 0 && !spared(r) {
			idle = append(idle, r)
		} else {
			held += r.Bytes
		}
		counted[r.Key] = counted[r.Key] || r.External
	}
	return idle, used, held
}

// victimsLocked unlists what must go for r to fit its tenant's quota and the tier's budget.
// If it cannot fit, nothing does.
func (m *Manager) victimsLocked(r *resident, t *tier, need int64) (victims []*resident, err error) {
	onTier := func(other *resident) bool { return other.Device == t.name }
	spared := func(other *resident) bool { return other.Tenant != r.Tenant && m.quota(other.Tenant, t) > 0 }
	if _, _, held := m.tallyLocked(onTier, spared); need > t.budget-held {
		flag := "--gpu-memory"
		if t == m.host {
			flag = "--memory-size"
		}
		return nil, errorf(NoRoom, "%s needs %s on %s, whose budget is %s with %s in use; end a replica, or raise %s",
			r.Model, units.Size(need), t.name, units.Size(t.budget), units.Size(held), flag)
	}
	if quota := m.quota(r.Tenant, t); quota > 0 {
		idle, used, held := m.tallyLocked(onGPUsOf(r.Tenant), spared)
		if need > quota-held {
			return nil, errorf(NoRoom, "%s needs %s, and the GPU quota of %s is %s with %s in use; end a replica, or raise the quota",
				r.Model, units.Size(need), r.Tenant, units.Size(quota), units.Size(held))
		}
		victims = m.takeLocked(idle, used+need-quota)
	}
	idle, used, _ := m.tallyLocked(onTier, spared)
	return append(victims, m.takeLocked(idle, used+need-t.budget)...), nil
}

func onGPUsOf(tenant string) func(*resident) bool {
	return func(r *resident) bool { return r.Tenant == tenant && r.Device != Host }
}

// GPUBytes gives the GPU memory that each tenant holds.
func (m *Manager) GPUBytes() map[string]int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	bytes := map[string]int64{}
	for _, r := range m.residents {
		if r.Device != Host {
			_, bytes[r.Tenant], _ = m.tallyLocked(onGPUsOf(r.Tenant), func(*resident) bool { return true })
		}
	}
	return bytes
}

// takeLocked unlists idle arenas, by priority and then age, until they make up bytes.
func (m *Manager) takeLocked(idle []*resident, bytes int64) []*resident {
	slices.SortFunc(idle, func(a, b *resident) int {
		return cmp.Or(cmp.Compare(a.Priority, b.Priority), a.LastUsed.Compare(b.LastUsed))
	})
	n := 0
	for ; n < len(idle) && bytes > 0; n++ {
		bytes -= idle[n].Bytes
		m.unlistLocked(idle[n])
		m.leaving[idle[n]] = true
	}
	return idle[:n]
}

// demoteLocked frees arenas that have been unlisted, after copying those of a GPU to RAM
// if there is room. It needs m.room, and not m.mu.
func (m *Manager) demoteLocked(victims []*resident) {
	for _, v := range victims {
		m.mu.Lock()
		delete(m.leaving, v)
		var lower *resident
		if v.Device != Host && !v.Condemned && !m.isInRAMLocked(v) {
			lower = m.beginLocked(v.Key, m.host, v.Priority)
			lower.table = v.table
			lower.Content = v.Content
			lower.files = v.files
		}
		m.mu.Unlock()
		kept := false
		if lower != nil {
			kept = m.copyDownLocked(v, lower)
			m.release(lower)
		}
		v.free()
		m.opts.Log.Info("evicted an idle model", "model", v.Model, "variant", v.Variant, "device", v.Device, "moved_to_ram", kept)
		m.opts.Changed()
	}
}

// isInRAMLocked also counts the copy of a checkpoint that all namespaces share.
func (m *Manager) isInRAMLocked(r *resident) bool {
	shared := r.Key
	if r.Checkpoint != "" {
		shared.Namespace = ""
	}
	return m.findLocked(r.Key, Host) != nil || m.findLocked(shared, Host) != nil
}

// copyDownLocked fills a new arena in RAM from a GPU's, and reports whether it could.
// It needs m.room, and not m.mu.
func (m *Manager) copyDownLocked(from, to *resident) bool {
	if m.reserveLocked(to) != nil || m.makeArena(to) != nil {
		return false
	}
	if copyArena(context.Background(), from, to) != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	to.endLoadingLocked()
	return true
}

// GiveWay moves the idle GPU arenas that match down to RAM, until they make up bytes.
func (m *Manager) GiveWay(bytes int64, match func(Resident) bool) {
	m.room.Lock()
	defer m.room.Unlock()
	m.mu.Lock()
	idle := slices.DeleteFunc(slices.Clone(m.residents), func(r *resident) bool {
		return r.Leases > 0 || r.Device == Host || !match(r.Resident)
	})
	victims := m.takeLocked(idle, bytes)
	m.mu.Unlock()
	m.demoteLocked(victims)
}

// Unload frees the arenas that match, on one device or on all if it is empty. If
// any of them is leased it frees none.
func (m *Manager) Unload(device string, match func(Resident) bool) (freed []Resident, err error) {
	if device != "" {
		t, err := m.tier(device)
		if err != nil {
			return nil, err
		}
		device = t.name
	}
	m.mu.Lock()
	victims := slices.DeleteFunc(slices.Clone(m.residents), func(r *resident) bool {
		elsewhere := device != "" && r.Device != device
		return elsewhere || !match(r.Resident)
	})
	if i := slices.IndexFunc(victims, func(r *resident) bool { return r.Leases > 0 }); i >= 0 {
		defer m.mu.Unlock()
		return nil, errorf(Conflict, "%s is in use on %s: a process is attached to it; end that process first",
			victims[i].Model, victims[i].Device)
	}
	for _, v := range victims {
		m.unlistLocked(v)
		freed = append(freed, v.Resident)
	}
	m.mu.Unlock()
	for _, v := range victims {
		v.free()
	}
	m.opts.Changed()
	return freed, nil
}

// Relieve has idle arenas give way on each GPU that has less than one part in
// headroom of its memory free.
func (m *Manager) Relieve(inventory *Inventory, headroom int64) {
	if !slices.ContainsFunc(m.Residents(), func(r Resident) bool { return r.Leases == 0 && r.Device != Host }) {
		return
	}
	for _, d := range inventory.Devices() {
		if d.FreeBytes != nil {
			m.GiveWay(d.TotalBytes/headroom-*d.FreeBytes, func(r Resident) bool { return SameDevice(r.Device, d.UUID) })
		}
	}
}
