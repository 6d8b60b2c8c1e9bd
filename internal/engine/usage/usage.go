// Package usage records what each tenant uses of a node, by day, for chargeback.
//
// The records are the user's data. Each month is a file, usage/YYYY-MM.json:
//
//	{"days": {"2026-12-25": {"search": {"fetched_bytes": 1024, "starts": 1, ...}}}}
package usage

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A Record is one tenant's day, or something to add to it.
type Record struct {
	FetchedBytes   int64   `json:"fetched_bytes"`
	PeerBytes      int64   `json:"peer_bytes"`
	Starts         int64   `json:"starts"`
	CacheByteHours float64 `json:"cache_byte_hours"`
	GPUByteHours   float64 `json:"gpu_byte_hours"`
}

func (r Record) plus(o Record) Record {
	return Record{r.FetchedBytes + o.FetchedBytes, r.PeerBytes + o.PeerBytes, r.Starts + o.Starts, r.CacheByteHours + o.CacheByteHours, r.GPUByteHours + o.GPUByteHours}
}

type monthFile struct {
	Days map[string]map[string]Record `json:"days"`
}

// A Ledger is safe for concurrent use.
type Ledger struct {
	dir    string
	saving sync.Mutex // Held for a whole save, which keeps them in order.

	mu      sync.Mutex // Guards the fields below.
	days    map[string]map[string]Record
	unsaved map[string]bool // Months.
	counted bool            // Bytes or starts are among what is unsaved.
}

// Open reads the records in dir. A file that cannot be parsed is kept under another name.
func Open(dir string, log *slog.Logger) (*Ledger, error) {
	l := &Ledger{dir: dir, days: map[string]map[string]Record{}, unsaved: map[string]bool{}}
	entries, _ := os.ReadDir(dir) // It is made at the first save.
	for _, e := range entries {
		if _, err := time.Parse("2006-01.json", e.Name()); err != nil {
			continue
		}
		path := filepath.Join(dir, e.Name())
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("read the usage records: %w; repair the file, or move it away", err)
		}
		var month monthFile
		if err := json.Unmarshal(text, &month); err != nil {
			aside := fmt.Sprint(path, ".damaged-", time.Now().Unix())
			log.Error("set a damaged usage file aside; that month's totals lack what it held", "file", aside, "cause", err)
			if err := os.Rename(path, aside); err != nil {
				return nil, err
			}
			continue
		}
		maps.Copy(l.days, month.Days)
	}
	return l, nil
}

// Add adds to a tenant's record for a day.
func (l *Ledger) Add(at time.Time, tenant string, r Record) {
	if r == (Record{}) {
		return
	}
	day := at.UTC().Format(time.DateOnly)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.days[day] == nil {
		l.days[day] = map[string]Record{}
	}
	l.days[day][tenant] = l.days[day][tenant].plus(r)
	l.unsaved[day[:len("2006-01")]], l.counted = true, l.counted || r.FetchedBytes+r.Starts > 0
}

// Counted reports whether bytes or starts have been added since the last Save.
func (l *Ledger) Counted() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.counted
}

// Save makes the records survive a crash.
func (l *Ledger) Save() (err error) {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.mu.Lock()
	files := map[string]monthFile{}
	for month := range l.unsaved {
		files[month] = monthFile{map[string]map[string]Record{}}
		for day, tenants := range l.days {
			if strings.HasPrefix(day, month) {
				files[month].Days[day] = maps.Clone(tenants)
			}
		}
	}
	l.unsaved, l.counted = map[string]bool{}, false
	l.mu.Unlock()
	for month, file := range files {
		if failed := cmp.Or(os.MkdirAll(l.dir, 0o700), kvfile.ReplaceJSON(filepath.Join(l.dir, month+".json"), file)); failed != nil {
			err = errors.Join(err, fmt.Errorf("save the usage records: %w; check the disk under --cache-dir", failed))
			l.mu.Lock()
			l.unsaved[month] = true
			l.mu.Unlock()
		}
	}
	return err
}

// Report sums the days asked for. idle are tenants to show even if they used nothing.
func (l *Ledger) Report(req api.UsageRequest, idle []string, visible func(tenant string) bool) api.Usage {
	out, sums := api.Usage{Tenants: []api.TenantUsage{}}, map[[2]string]Record{}
	for _, tenant := range idle {
		if !req.Daily && visible(tenant) {
			sums[[2]string{"", tenant}] = Record{}
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for day, tenants := range l.days {
		for tenant, r := range tenants {
			if day < req.Since || req.Until != "" && day > req.Until || !visible(tenant) {
				continue
			}
			key := [2]string{"", tenant}
			if req.Daily {
				key[0] = day
			}
			sums[key], out.Since, out.Until = sums[key].plus(r), min(cmp.Or(out.Since, day), day), max(out.Until, day)
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(sums), func(a, b [2]string) int { return slices.Compare(a[:], b[:]) }) {
		r := sums[key]
		out.Tenants = append(out.Tenants, api.TenantUsage{
			Day: key[0], Tenant: key[1], FetchedBytes: r.FetchedBytes, PeerBytes: r.PeerBytes, Starts: r.Starts, CacheByteHours: r.CacheByteHours, GPUByteHours: r.GPUByteHours,
		})
	}
	return out
}
