// Package usage records what each tenant uses of a node, by day, for chargeback.
//
// The records are the user's data. Each month is a file, usage/YYYY-MM.json:
//
//	{"days": {"2026-12-25": {"search": {"fetched_bytes": 1024, "starts": 1, ...}}}}
package usage

import (
	"encoding/json"
	"errors"
	"fmt"
	"iter"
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
	r.FetchedBytes += o.FetchedBytes
	r.PeerBytes += o.PeerBytes
	r.Starts += o.Starts
	r.CacheByteHours += o.CacheByteHours
	r.GPUByteHours += o.GPUByteHours
	return r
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
	l.unsaved[day[:len("2006-01")]] = true
	l.counted = l.counted || r.FetchedBytes+r.Starts > 0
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
	clear(l.unsaved)
	l.counted = false
	l.mu.Unlock()
	for month, file := range files {
		failed := os.MkdirAll(l.dir, 0o700)
		if failed == nil {
			failed = kvfile.ReplaceJSON(filepath.Join(l.dir, month+".json"), file)
		}
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("save the usage records: %w; check the disk under --cache-dir", failed))
			l.mu.Lock()
			l.unsaved[month] = true
			l.mu.Unlock()
		}
	}
	return err
}

// A Report is the usage of some days. Its rows are made as they are taken, a day at a time.
type Report struct {
	Since, Until string // The first and last days that have a record.
	Rows         iter.Seq[api.TenantUsage]
}

// Report sums the days asked for. idle are tenants to show even if they used nothing.
func (l *Ledger) Report(req api.UsageRequest, idle []string, visible func(tenant string) bool) Report {
	var report Report
	days := l.daysOf(req, visible)
	if len(days) > 0 {
		report.Since = days[0]
		report.Until = days[len(days)-1]
	}
	report.Rows = func(yield func(api.TenantUsage) bool) {
		if !req.Daily {
			yieldRows(yield, "", l.sum(days, idle), visible)
			return
		}
		for _, day := range days {
			if !yieldRows(yield, day, l.sum([]string{day}, nil), visible) {
				return
			}
		}
	}
	return report
}

// daysOf gives the days asked for on which a visible tenant has a record, in order.
func (l *Ledger) daysOf(req api.UsageRequest, visible func(tenant string) bool) (days []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for day, tenants := range l.days {
		tooLate := req.Until != "" && day > req.Until
		if day < req.Since || tooLate {
			continue
		}
		for tenant := range tenants {
			if visible(tenant) {
				days = append(days, day)
				break
			}
		}
	}
	slices.Sort(days)
	return days
}

// sum adds up some days by tenant. It takes the lock for each, since every fetch needs that too.
func (l *Ledger) sum(days, idle []string) map[string]Record {
	sums := map[string]Record{}
	for _, tenant := range idle {
		sums[tenant] = Record{}
	}
	for _, day := range days {
		l.mu.Lock()
		for tenant, r := range l.days[day] {
			sums[tenant] = sums[tenant].plus(r)
		}
		l.mu.Unlock()
	}
	return sums
}

// yieldRows reports whether yield wants more.
func yieldRows(yield func(api.TenantUsage) bool, day string, sums map[string]Record, visible func(tenant string) bool) bool {
	for _, tenant := range slices.Sorted(maps.Keys(sums)) {
		r := sums[tenant]
		row := api.TenantUsage{
			Day: day, Tenant: tenant, FetchedBytes: r.FetchedBytes, PeerBytes: r.PeerBytes, Starts: r.Starts,
			CacheByteHours: r.CacheByteHours, GPUByteHours: r.GPUByteHours,
		}
		if visible(tenant) && !yield(row) {
			return false
		}
	}
	return true
}
