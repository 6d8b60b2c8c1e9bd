// Package kvfile keeps records that can be rebuilt in a bbolt file, and never
// lets damage to that file stop the daemon or pass for data.
//
// Each value is stored as:
//
//	| checksum: xxhash of the key XOR xxhash of the value, 8 bytes | value |
//
// The bucket's sequence number is the total of those checksums, plus one. It shows a
// record that is missing, or that a bad link has brought back from a free page. In a
// file of the first release it is zero, and is not checked.
package kvfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

var bucket = []byte("records")

const (
	checksumSize = 8
	noTotal      = 0
	emptyTotal   = 1

	// copyBatch bounds the bytes of records that a copy holds in memory.
	copyBatch = 4 << 20

	freshSuffix = ".new"
)

func checksum(key, value []byte) uint64 { return xxhash.Sum64(key) ^ xxhash.Sum64(value) }

// A File is safe for concurrent use. The caller keeps other processes away.
//
// bbolt has no checksums, and a write trusts more of a file than a read does: one wrong
// byte in the list of free pages has it write over records, or allocate without end. So
// Open only reads, and the first Write moves the records into a file of this process's making.
type File struct {
	path string

	mu      sync.Mutex // Guards the fields below.
	db      *bolt.DB   // Nil until the first write, and after damage.
	damaged bool       // The next write must begin a new file.
	closed  bool
}

// Open returns the file at path and all of its records. A damaged file is set
// aside as path.damaged, and nothing in it is believed.
func Open(path string, log *slog.Logger) (*File, map[string][]byte, error) {
	_ = os.Remove(path + freshSuffix) // A crash may have left one.
	records := map[string][]byte{}
	err := scan(path, func(key string, value []byte) error {
		records[key] = value
		return nil
	})
	switch {
	case err == nil:
		return &File{path: path}, records, nil
	case errors.Is(err, errDamaged):
		log.Warn("set a damaged index aside and began a new one; what it listed will be fetched again, and pins are kept",
			"file", path+".damaged", "cause", err)
		if err := os.Rename(path, path+".damaged"); err != nil {
			return nil, nil, err
		}
	case !errors.Is(err, fs.ErrNotExist):
		return nil, nil, err
	}
	db, err := create(path, func(db *bolt.DB) error { return update(db, nil) })
	if err != nil {
		return nil, nil, err
	}
	return &File{path: path, db: db}, nil, nil
}

func openForWriting(path string) (db *bolt.DB, err error) {
	defer recoverAs(errPanicked, &err, debug.SetPanicOnFault(true))
	db, err = bolt.Open(path, 0o600, nil)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return db, nil
}

// create fills a new file, and then puts it in the place of path.
func create(path string, fill func(*bolt.DB) error) (*bolt.DB, error) {
	fresh := path + freshSuffix
	defer os.Remove(fresh)
	db, err := openForWriting(fresh)
	if err != nil {
		return nil, err
	}
	db.NoSync = true
	err = fill(db)
	db.NoSync = false
	if err == nil {
		err = db.Sync()
	}
	if err == nil {
		err = os.Rename(fresh, path)
	}
	if err == nil {
		err = syncFolder(filepath.Dir(path))
	}
	if err == nil {
		return db, nil
	}
	if !errors.Is(err, errPanicked) {
		db.Close()
	}
	return nil, err
}

// ErrReplaced means that the file was damaged while it was open. The changes were
// stored, in a new file that lacks all earlier records.
var ErrReplaced = errors.New("the file was damaged while in use, and has been begun again")

// Write stores the changes durably, all or none. A nil value deletes its key.
func (f *File) Write(changes map[string][]byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return fmt.Errorf("write %s: %w", f.path, fs.ErrClosed)
	}
	if !f.damaged {
		err := f.writeLocked(changes)
		lost := errors.Is(err, errDamaged) || errors.Is(err, errPanicked) || errors.Is(err, fs.ErrNotExist)
		if !lost {
			return err
		}
		f.db = nil
		f.damaged = true
	}
	db, err := create(f.path, func(db *bolt.DB) error { return update(db, changes) })
	if err != nil {
		return err
	}
	f.db = db
	f.damaged = false
	return fmt.Errorf("%s: %w", f.path, ErrReplaced)
}

func (f *File) writeLocked(changes map[string][]byte) (err error) {
	if f.db == nil {
		f.db, err = create(f.path, func(db *bolt.DB) error { return copyRecords(db, f.path) })
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			f.db, err = openForWriting(f.path) // This write may be part of making room.
		}
		if err != nil {
			return err
		}
	}
	return update(f.db, changes)
}

func copyRecords(to *bolt.DB, from string) error {
	batch, size := map[string][]byte{}, 0
	err := scan(from, func(key string, value []byte) error {
		batch[key] = value
		size += len(key) + len(value)
		if size < copyBatch {
			return nil
		}
		full := batch
		batch, size = map[string][]byte{}, 0
		return update(to, full)
	})
	if err != nil {
		return err
	}
	return update(to, batch)
}

// errPanicked is a write that met damage. bbolt's locks may still be held, so the
// database cannot even be closed.
var errPanicked = errors.New("the file cannot be written")

func update(db *bolt.DB, changes map[string][]byte) (err error) {
	defer recoverAs(errPanicked, &err, debug.SetPanicOnFault(true))
	return db.Update(func(tx *bolt.Tx) error {
		b := tx.Bucket(bucket)
		if b != nil {
			return apply(b, b.Sequence(), changes)
		}
		b, err := tx.CreateBucket(bucket)
		if err != nil {
			return err
		}
		return apply(b, emptyTotal, changes)
	})
}

// apply makes the changes in a bucket whose checksums have this total.
func apply(b *bolt.Bucket, total uint64, changes map[string][]byte) error {
	keepsTotal := total != noTotal
	// bbolt splits a page only at the commit, so keys out of order cost the square of their number.
	for _, name := range slices.Sorted(maps.Keys(changes)) {
		key, value := []byte(name), changes[name]
		if old := b.Get(key); old != nil {
			total -= binary.LittleEndian.Uint64(old)
		}
		var err error
		if value == nil {
			err = b.Delete(key)
		} else {
			sum := checksum(key, value)
			total += sum
			stored := binary.LittleEndian.AppendUint64(make([]byte, 0, checksumSize+len(value)), sum)
			err = b.Put(key, append(stored, value...))
		}
		if err != nil {
			return err
		}
	}
	if !keepsTotal {
		return nil
	}
	return b.SetSequence(total)
}

// recoverAs turns a panic into an error of one kind, and restores SetPanicOnFault. bbolt panics
// at a bad page. It also maps the file, so one that was cut short, or that the disk cannot read, faults.
func recoverAs(kind error, err *error, panicOnFault bool) {
	debug.SetPanicOnFault(panicOnFault)
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%w: %v", kind, cause)
	}
}

// Close closes the file.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	if f.db == nil {
		return nil
	}
	return f.db.Close()
}
