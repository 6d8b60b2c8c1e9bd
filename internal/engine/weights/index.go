package weights

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
)

// maxShards limits the files that one index may name.
const maxShards = 10_000

// ParseIndex gives the files that a shard index names in its weight_map, sorted.
// They are whatever the author wrote, and may point anywhere.
func ParseIndex(r io.Reader) ([]string, error) {
	in := bufio.NewReader(io.LimitReader(r, MaxHeaderBytes))
	if first, _, err := in.ReadRune(); err == nil && first != '\uFEFF' {
		_ = in.UnreadRune() // It cannot fail after ReadRune.
	}
	s := newJSONStream(in)
	files := map[string]bool{}
	err := s.object(func(key string) error {
		if key != "weight_map" {
			return s.skip()
		}
		return s.object(func(string) error {
			var file string
			if err := s.Decode(&file); err != nil {
				return err
			}
			files[file] = true
			if len(files) > maxShards || len(file) > MaxNameBytes {
				return fmt.Errorf("it is over the limit of %d files or %d bytes a name", maxShards, MaxNameBytes)
			}
			return nil
		})
	})
	if err == nil && len(files) == 0 {
		err = errors.New("it has no weight_map")
	}
	if err != nil {
		return nil, fmt.Errorf("bad shard index: %w", err)
	}
	return slices.Sorted(maps.Keys(files)), nil
}
