package kvfile

// A record that cannot be rebuilt is written to a spare file, which then changes places
// with it. The spare is kept as large as the record, so a record that does not grow can
// be replaced on a disk that has no block and no inode left.

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const spareSuffix = ".spare"

// ReplaceJSON is for records that cannot be rebuilt, and that people may read and
// repair. It leaves either the old content or the new, whenever power fails.
func ReplaceJSON(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	spare, err := openSpare(path)
	if err != nil {
		return err
	}
	_, err = spare.Write(text)
	if err == nil {
		err = spare.Truncate(int64(len(text)))
	}
	if err := errors.Join(err, spare.Sync(), spare.Close()); err != nil {
		return err
	}
	if unix.Renameat2(unix.AT_FDCWD, spare.Name(), unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) != nil {
		// There is no record yet, or the filesystem cannot exchange names.
		if err := os.Rename(spare.Name(), path); err != nil {
			return err
		}
	}
	// Until this sync, a power cut could bring back the old record, so the spare must not change.
	if err := syncFolder(filepath.Dir(path)); err != nil {
		return err
	}
	KeepRoom(path)
	return nil
}

func openSpare(path string) (*os.File, error) {
	return os.OpenFile(path+spareSuffix, os.O_WRONLY|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
}

func syncFolder(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// KeepRoom makes a record's spare file as large as the record, if the disk has the room.
func KeepRoom(path string) {
	record, err := os.Stat(path)
	if err != nil {
		return
	}
	spare, err := openSpare(path)
	if err != nil {
		return
	}
	defer spare.Close()
	if info, err := spare.Stat(); err == nil && info.Size() < record.Size() {
		_, _ = spare.WriteAt(bytes.Repeat([]byte{' '}, int(record.Size()-info.Size())), info.Size())
	}
}
