package kvfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"syscall"

	bolt "go.etcd.io/bbolt"
)

var errDamaged = errors.New("the file is damaged")

// scan gives visit each record of a file once, and changes nothing. Only if it returns
// nil were the records sound.
func scan(path string, visit func(key string, value []byte) error) error {
	s := &scanner{path: path, visit: visit}
	// The rest of the process can allocate enough to have a slow step stopped. Only a loop
	// gets the same step stopped twice.
	for lastStopped := int64(0); ; {
		stopped, err := s.pass()
		switch stopped {
		case 0:
			return err
		case lastStopped:
			return fmt.Errorf("%w: its pages form a loop", errDamaged)
		}
		lastStopped = stopped
	}
}

type scanner struct {
	path    string
	visit   func(key string, value []byte) error
	visited int // A second pass does not visit these again.
}

// pass reads the file from its start. It gives the step at which the watchdog stopped it, or 0.
func (s *scanner) pass() (stopped int64, err error) {
	info, err := os.Stat(s.path)
	if err != nil {
		return 0, err
	}
	defer recoverAs(errDamaged, &err, debug.SetPanicOnFault(true))
	db, err := bolt.Open(s.path, 0o600, &bolt.Options{ReadOnly: true, MmapFlags: syscall.MAP_POPULATE}) // Else each page is a read of its own.
	if err != nil {
		return 0, explainOpen(s.path, err)
	}
	defer db.Close()
	dog := startWatchdog(db, info.Size())
	defer func() { stopped = dog.end() }()
	return 0, db.View(func(tx *bolt.Tx) error { return s.walk(tx, dog) })
}

// explainOpen blames the file, unless the process lacks a right or a resource.
func explainOpen(path string, err error) error {
	for _, lack := range []error{fs.ErrPermission, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM} {
		if errors.Is(err, lack) {
			return fmt.Errorf("read %s: %w", path, err)
		}
	}
	return fmt.Errorf("%w: %w", errDamaged, err)
}

func (s *scanner) walk(tx *bolt.Tx, dog *watchdog) error {
	var b *bolt.Bucket
	dog.step(func() { b = tx.Bucket(bucket) })
	if b == nil {
		return fmt.Errorf("%w: it has no records", errDamaged)
	}

	cursor := b.Cursor()
	total := uint64(emptyTotal)
	var key, stored, lastKey []byte
	dog.step(func() { key, stored = cursor.First() })
	for seen := 0; key != nil; seen++ {
		if len(stored) < checksumSize {
			return fmt.Errorf("%w: a record is cut short", errDamaged)
		}
		sum, value := binary.LittleEndian.Uint64(stored), stored[checksumSize:]
		if sum != checksum(key, value) {
			return fmt.Errorf("%w: a record fails its checksum", errDamaged)
		}
		if bytes.Compare(key, lastKey) <= 0 {
			return fmt.Errorf("%w: its records are out of order", errDamaged)
		}
		if seen == s.visited {
			if err := s.visit(string(key), bytes.Clone(value)); err != nil {
				return err
			}
			s.visited++
		}
		total += sum
		lastKey = key
		dog.step(func() { key, stored = cursor.Next() })
	}

	if b.Sequence() != noTotal && b.Sequence() != total {
		return fmt.Errorf("%w: its records are not those that were last written", errDamaged)
	}
	return nil
}
