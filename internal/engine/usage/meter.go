package usage

import (
	"context"
	"log/slog"
	"time"
)

const (
	sampleEvery = time.Second
	saveEvery   = time.Minute // When nothing has changed but the time.
)

// Holdings gives the bytes that each tenant has now, on disk and on GPUs.
type Holdings func() (cache, gpu map[string]int64)

// Meter adds up byte-hours, and saves the ledger, until ctx ends.
func (l *Ledger) Meter(ctx context.Context, holdings Holdings, log *slog.Logger) {
	sampled := time.Now()
	saved := sampled
	failing := false
	tick := time.Tick(sampleEvery)
	for ctx.Err() == nil {
		select {
		case <-tick:
		case <-ctx.Done():
		}
		now := time.Now()
		hours := now.Sub(sampled).Hours()
		sampled = now
		cache, gpu := holdings()
		for tenant, bytes := range cache {
			l.Add(now, tenant, Record{CacheByteHours: float64(bytes) * hours})
		}
		for tenant, bytes := range gpu {
			l.Add(now, tenant, Record{GPUByteHours: float64(bytes) * hours})
		}
		if l.Counted() || now.Sub(saved) > saveEvery || ctx.Err() != nil {
			err := l.Save()
			if err != nil && !failing {
				log.Error("cannot save the usage records; they are kept in memory", "cause", err)
			}
			saved = now
			failing = err != nil
		}
	}
}
