package weights

import (
	"fmt"
	"io"
	"os"
)

// ParseFile reads the header of a file and gives its size. The content says which
// format it is, since caches often store weights under a bare hash.
func ParseFile(path string) (*Header, int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, 0, err
	}
	format := FormatOf(path)
	var magic [4]byte
	if _, err := f.ReadAt(magic[:], 0); err == nil && string(magic[:]) == "GGUF" {
		format = GGUF
	}
	h, err := Parse(format, io.NewSectionReader(f, 0, size), size)
	if err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return h, size, err
}
