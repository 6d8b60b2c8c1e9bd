package e2e

// The source of TestALoadGetsOneRevisionOrAnError: a Hub whose models are overwritten, and
// whose transfers are damaged or held up.

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

const (
	shardsPerModel = 3
	// A shard has this many tensors of 1 MiB. One of up to 6 MiB would be checked before its first byte.
	tensorsPerShard = 7
	damagedOffset   = 3*MiB + 12345
)

func shardName(i int) string {
	return fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, shardsPerModel)
}

func tensorName(shard, i int) string { return fmt.Sprintf("shard%d.tensor%d", shard, i) }

// A damage is how far the one damaged transfer of a shard has got.
type damage int

const (
	undamaged damage = iota
	armed            // The next transfer of the byte at damagedOffset flips it.
	sent             // The node may have it, and may serve it until it has checked the file.
	removed          // The node has evicted the file, or has a checked copy in its place.
	condemned        // The node has logged that the file fails its checksum.
)

type shardFile struct {
	synth.Content
	revision *modelRevision
	damage   damage // Guarded by the source's mu.
}

type modelRevision struct {
	number   int
	commit   string
	shards   [shardsPerModel]*shardFile
	squashed bool // The Hub has it no more.
}

// A gate holds up the transfers of one shard of one model.
type gate struct {
	files   map[*shardFile]bool
	reached chan struct{}
	opened  chan struct{}
	reach   func()
	open    func()
}

type shardSource struct {
	*hubstub.Hub
	seeds uint64

	mu     sync.Mutex // Guards the fields below, and each file's damage.
	byHash map[string]*shardFile
	gate   *gate
}

func newShardSource(t *testing.T) *shardSource {
	s := &shardSource{Hub: hubstub.Start(t), byHash: map[string]*shardFile{}}
	s.Set(hubstub.Settings{Files: s.serveFile})
	return s
}

// commit uploads a revision that shares no tensor with any other.
func (s *shardSource) commit(repo string, number int) *modelRevision {
	revision := &modelRevision{number: number}
	files := synth.Model{"config.json": text(`{"model_type":"llama"}`)}
	weightMap := map[string]string{}
	for i := range shardsPerModel {
		var list []synth.Tensor
		for j := range tensorsPerShard {
			list = append(list, synth.Tensor{Name: tensorName(i, j), Shape: []int64{512, 1024}})
			weightMap[tensorName(i, j)] = shardName(i)
		}
		s.seeds++
		file := &shardFile{Content: synth.Safetensors(list, s.seeds), revision: revision}
		revision.shards[i] = file
		files[shardName(i)] = file.Content

		hash := sha256.New()
		_, _ = io.Copy(hash, file.Reader())
		s.mu.Lock()
		s.byHash[fmt.Sprintf("/%x", hash.Sum(nil))] = file
		s.mu.Unlock()
	}
	index, _ := json.Marshal(map[string]any{"weight_map": weightMap})
	files["model.safetensors.index.json"] = synth.Bytes(index)
	revision.commit = s.Commit(repo, "main", files)
	return revision
}

// advance moves a file's damage on, if it is at from.
func (s *shardSource) advance(file *shardFile, from, to damage) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if file.damage != from {
		return false
	}
	file.damage = to
	return true
}

func (s *shardSource) damageOf(file *shardFile) damage {
	s.mu.Lock()
	defer s.mu.Unlock()
	return file.damage
}

// holdUp makes the transfers of one shard of these revisions wait until the gate is opened.
func (s *shardSource) holdUp(revisions []*modelRevision, shard int) *gate {
	g := &gate{files: map[*shardFile]bool{}, reached: make(chan struct{}), opened: make(chan struct{})}
	g.reach = sync.OnceFunc(func() { close(g.reached) })
	g.open = sync.OnceFunc(func() { close(g.opened) })
	for _, revision := range revisions {
		g.files[revision.shards[shard]] = true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gate = g
	return g
}

func (s *shardSource) openGate() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gate != nil {
		s.gate.open()
	}
}

func (s *shardSource) serveFile(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
	s.mu.Lock()
	file, g := s.byHash[r.URL.Path], s.gate
	s.mu.Unlock()
	if g != nil && g.files[file] {
		g.reach()
		select {
		case <-g.opened:
		case <-r.Context().Done():
		}
	}
	body := &damagingWriter{ResponseWriter: w, source: s, file: file}
	_, _ = fmt.Sscanf(strings.TrimPrefix(r.Header.Get("Range"), "bytes="), "%d", &body.offset)
	next.ServeHTTP(body, r)
	return true
}

// A damagingWriter flips the byte at damagedOffset, if its file is armed.
type damagingWriter struct {
	http.ResponseWriter
	source *shardSource
	file   *shardFile
	offset int64
}

func (w *damagingWriter) Write(p []byte) (int, error) {
	at := damagedOffset - w.offset
	w.offset += int64(len(p))
	if at >= 0 && at < int64(len(p)) && w.source.advance(w.file, armed, sent) {
		p = bytes.Clone(p)
		p[at] ^= 0xff
	}
	return w.ResponseWriter.Write(p)
}

// identify finds the revision whose shard begins with data, which reaches into the tensors.
// It gives nil for any other bytes.
func identify(revisions []*modelRevision, shard int, data []byte) (file *shardFile, damaged bool) {
	for _, revision := range revisions {
		file := revision.shards[shard]
		if file.Matches(data, 0) {
			return file, false
		}
		if len(data) <= damagedOffset {
			continue
		}
		flipped := []byte{^data[damagedOffset]}
		restMatches := file.Matches(data[:damagedOffset], 0) && file.Matches(data[damagedOffset+1:], damagedOffset+1)
		if restMatches && file.Matches(flipped, damagedOffset) {
			return file, true
		}
	}
	return nil, false
}
