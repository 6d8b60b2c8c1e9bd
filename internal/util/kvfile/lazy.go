package kvfile

import (
	"encoding/json"
	"errors"
	"log/slog"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/backoff"
)

// lazyDelay is how long changes gather before they are written together.
const lazyDelay = 100 * time.Millisecond

var retry = backoff.Policy{First: time.Second, Most: 10 * time.Second}

// A Lazy is a File of JSON records whose writers never wait for the disk.
type Lazy struct {
	file *File
	log  *slog.Logger

	writing  sync.Mutex // Held for a whole flush, which keeps them in order. Guards failures.
	failures int        // Flushes in a row.

	mu      sync.Mutex // Guards the fields below.
	pending map[string]any
	timer   *time.Timer
	closed  bool
}

// OpenLazy is Open for a Lazy.
func OpenLazy(path string, log *slog.Logger) (*Lazy, map[string][]byte, error) {
	file, records, err := Open(path, log)
	if err != nil {
		return nil, nil, err
	}
	return &Lazy{file: file, log: log, pending: map[string]any{}}, records, nil
}

// Set stores value soon; it must not change afterwards. Nil deletes the key.
func (l *Lazy) Set(key string, value any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pending[key] = value
	l.scheduleLocked(lazyDelay)
}

func (l *Lazy) scheduleLocked(delay time.Duration) {
	if l.timer == nil && !l.closed {
		l.timer = time.AfterFunc(delay, func() {
			if err := l.Flush(); err != nil {
				l.log.Warn("could not save the catalog; trying again", "cause", err)
			}
		})
	}
}

// Flush writes what is pending now. What fails stays pending.
func (l *Lazy) Flush() error {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	batch := l.pending
	if l.timer != nil {
		l.timer.Stop()
	}
	l.pending, l.timer = map[string]any{}, nil
	l.mu.Unlock()

	err := l.write(batch)
	if errors.Is(err, ErrReplaced) {
		l.log.Warn("an index was damaged; after a restart, what it held will be listed again", "cause", err)
		err = nil
	}
	if err == nil {
		l.failures = 0
		return nil
	}

	l.failures++
	l.mu.Lock()
	defer l.mu.Unlock()
	for key, value := range batch {
		if _, newer := l.pending[key]; !newer {
			l.pending[key] = value
		}
	}
	l.scheduleLocked(retry.Pause(l.failures))
	return err
}

func (l *Lazy) write(batch map[string]any) error {
	if len(batch) == 0 {
		return nil
	}
	changes := make(map[string][]byte, len(batch))
	for key, value := range batch {
		if value == nil {
			changes[key] = nil
			continue
		}
		text, err := json.Marshal(value)
		if err != nil {
			return err
		}
		changes[key] = text
	}
	return l.file.Write(changes)
}

// Close writes what is pending and closes the file.
func (l *Lazy) Close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	defer l.file.Close()
	return l.Flush()
}
