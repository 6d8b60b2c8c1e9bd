package enginetest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"strings"
	"sync"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A Source is an origin in memory, whose checksums are SHA-256. It is safe for concurrent use.
type Source struct {
	Name string

	mu      sync.Mutex
	objects map[string]*object
	silent  bool
}

type object struct {
	data      []byte
	version   string
	damaged   int // How many more reads give a wrong first byte.
	reads     int
	checksums int
}

// Put adds or overwrites an object.
func (s *Source) Put(key string, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[string]*object{}
	}
	s.objects[key] = &object{data: data, version: fmt.Sprintf("v%.8x", sha256.Sum256(data))}
}

// Damage has the next reads of an object's start give a wrong first byte.
func (s *Source) Damage(key string, reads int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.objects[key].damaged = reads
}

// Silence has every later read and checksum wait until its context ends.
func (s *Source) Silence() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.silent = true
}

// Asked counts the reads of an object, and the requests for its checksum.
func (s *Source) Asked(key string) (reads, checksums int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.objects[key].reads, s.objects[key].checksums
}

// ID implements origin.Source.
func (s *Source) ID() string { return "memory:" + s.Name }

// List implements origin.Source.
func (s *Source) List(_ context.Context, dir string) iter.Seq2[origin.Entry, error] {
	s.mu.Lock()
	defer s.mu.Unlock()
	children := map[string]origin.Entry{}
	for key, o := range s.objects {
		if key == dir || !model.Inside(key, dir) {
			continue
		}
		name, _, isDir := strings.Cut(strings.TrimPrefix(key[len(dir):], "/"), "/")
		children[name] = origin.Entry{Name: name, Dir: true}
		if !isDir {
			children[name] = origin.Entry{Name: name, Size: int64(len(o.data)), Version: o.version}
		}
	}
	return func(yield func(origin.Entry, error) bool) {
		if len(children) == 0 && dir != "" {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
		for _, e := range children {
			if !yield(e, nil) {
				return
			}
		}
	}
}

// visit calls f with the version that is asked for.
func (s *Source) visit(ctx context.Context, obj origin.Object, f func(*object)) error {
	s.mu.Lock()
	if s.silent {
		s.mu.Unlock()
		<-ctx.Done()
		return ctx.Err()
	}
	defer s.mu.Unlock()
	o := s.objects[obj.Key]
	if o == nil || o.version != obj.Version {
		return origin.ErrChanged
	}
	f(o)
	return nil
}

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (body io.ReadCloser, err error) {
	err = s.visit(ctx, obj, func(o *object) {
		o.reads++
		sent := bytes.Clone(o.data[off : off+n])
		if off == 0 && o.damaged > 0 {
			o.damaged--
			sent[0]++
		}
		body = io.NopCloser(bytes.NewReader(sent))
	})
	return body, err
}

// Checksum implements origin.Source.
func (s *Source) Checksum(ctx context.Context, obj origin.Object) (sum *origin.Checksum, err error) {
	err = s.visit(ctx, obj, func(o *object) {
		o.checksums++
		sum = &origin.Checksum{Algorithm: origin.SHA256, Hex: fmt.Sprintf("%x", sha256.Sum256(o.data))}
	})
	return sum, err
}
