package load

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// A Journal is a folder with a small file for each load that holds a name.
//
// It has only to outlive the daemon, and not the machine, whose end is the loader's too.
// So a write is never synced, and costs an open no wait for the disk. A record from
// before the last boot is dropped.
type Journal struct{ dir, boot string }

type journalFile struct {
	Boot  string `json:"boot"`
	Model string `json:"model"`
	Record
}

// OpenJournal gives the journal in dir, and the records in it by model. boot names this boot of the machine.
func OpenJournal(dir, boot string) (*Journal, map[string]Record, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	j, records := &Journal{dir, boot}, map[string]Record{}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		var file journalFile
		text, err := os.ReadFile(path)
		if err == nil && json.Unmarshal(text, &file) == nil && file.Boot == boot && path == j.path(file.Model) {
			records[file.Model] = file.Record
		} else if err := os.RemoveAll(path); err != nil {
			return nil, nil, err
		}
	}
	return j, records, nil
}

func (j *Journal) path(model string) string {
	return filepath.Join(j.dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(model))))
}

// Write replaces a model's record. Calls for one model must not overlap.
func (j *Journal) Write(model string, r Record) error {
	text, _ := json.Marshal(journalFile{j.boot, model, r}) // Strings and numbers always encode.
	next := j.path(model) + ".next"
	if err := os.WriteFile(next, text, 0o600); err != nil {
		return err
	}
	return os.Rename(next, j.path(model))
}

// Remove drops a model's record, if it has one.
func (j *Journal) Remove(model string) error {
	if err := os.Remove(j.path(model)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
