// Package kvfile keeps records that can be rebuilt in a bbolt file, and never
// lets damage to that file stop the daemon or pass for data.
//
// Each value is stored as:
//
//	| xxhash of key and value: 8 bytes | value |
package kvfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

var bucket = []byte("records")

// A File is safe for concurrent use. The caller keeps other processes away.
type File struct {
	path string

	mu sync.Mutex // Guards db, which is nil after damage until it has been replaced.
	db *bolt.DB
}

// Open returns the file at path and all of its records. A damaged file is set
// aside as path.damaged, and nothing in it is believed.
//
// The records are copied into a fresh file, because bbolt panics on a bad page
// whenever it first meets it, and reading does not meet them all.
func Open(path string, log *slog.Logger) (*File, map[string][]byte, error) {
	records, err := readAll(path)
	if errors.Is(err, fs.ErrPermission) {
		return nil, nil, err
	} else if err != nil {
		records = nil
		log.Warn("set a damaged index aside and began a new one; what it listed will be fetched again, and pins are kept", "file", path+".damaged", "cause", err)
		if err := os.Rename(path, path+".damaged"); err != nil {
			return nil, nil, err
		}
	}
	f, err := create(path, records)
	if errors.Is(err, syscall.ENOSPC) && records != nil {
		f, err = open(path) // No room for a copy until the caller has evicted.
	}
	return f, records, err
}

func open(path string) (*File, error) {
	db, err := bolt.Open(path, 0o600, nil)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return &File{path: path, db: db}, nil
}

func create(path string, records map[string][]byte) (*File, error) {
	fresh := path + ".new"
	if err := os.Remove(fresh); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	defer os.Remove(fresh)
	f, err := open(fresh)
	if err != nil {
		return nil, err
	}
	if err = f.update(records); err == nil {
		f.path, err = path, os.Rename(fresh, path)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func readAll(path string) (records map[string][]byte, err error) {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	defer survive(&err, debug.SetPanicOnFault(true))
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer db.Close()
	if err := checkLoops(path, db.Info().PageSize); err != nil {
		return nil, err
	}
	records = map[string][]byte{}
	return records, db.View(func(tx *bolt.Tx) error {
		b := tx.Bucket(bucket)
		if b == nil {
			return errors.New("it has no records")
		}
		return b.ForEach(func(k, v []byte) error {
			if _, twice := records[string(k)]; twice || len(v) < 8 || binary.LittleEndian.Uint64(v) != sum(k, v[8:]) {
				return errors.New("a record fails its checksum")
			}
			records[string(k)] = bytes.Clone(v[8:])
			return nil
		})
	})
}

func sum(key, value []byte) uint64 { return xxhash.Sum64(key) ^ xxhash.Sum64(value) }

var errPanic = errors.New("it cannot be read")

// survive turns a panic into an error. bbolt panics at a bad page, and it maps the
// file, so one that was cut short, or that the disk cannot read, faults.
func survive(err *error, panicOnFault bool) {
	debug.SetPanicOnFault(panicOnFault)
	if r := recover(); r != nil {
		*err = fmt.Errorf("%w: %v", errPanic, r)
	}
}

// ErrReplaced means that the file was damaged while it was open. The changes were
// stored, in a new file that lacks all earlier records.
var ErrReplaced = errors.New("the file was damaged while in use, and has been begun again")

// Write stores the changes durably, all or none. A nil value deletes its key.
func (f *File) Write(changes map[string][]byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.db != nil {
		if err := f.update(changes); !errors.Is(err, errPanic) {
			return err
		}
	}
	fresh, err := create(f.path, changes)
	if err != nil {
		return err
	}
	f.db = fresh.db
	return fmt.Errorf("%s: %w", f.path, ErrReplaced)
}

func (f *File) update(changes map[string][]byte) (err error) {
	defer func() {
		if errors.Is(err, errPanic) {
			f.db = nil // Its locks may still be held, so it cannot even be closed.
		}
	}()
	defer survive(&err, debug.SetPanicOnFault(true))
	return f.db.Update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists(bucket)
		// bbolt splits a page only at the commit, so keys out of order cost the square of their number.
		for _, k := range slices.Sorted(maps.Keys(changes)) {
			if err != nil {
				break
			}
			key, v := []byte(k), changes[k]
			if v == nil {
				err = b.Delete(key)
			} else {
				err = b.Put(key, append(binary.LittleEndian.AppendUint64(make([]byte, 0, 8+len(v)), sum(key, v)), v...))
			}
		}
		return err
	})
}

// Close closes the file.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.db == nil {
		return nil
	}
	return f.db.Close()
}
