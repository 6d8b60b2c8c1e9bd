package hubserver

// A file's id is its ETag and its name in the client's cache, and clients check files against
// it. So one id never names two contents, and a file keeps the first id that it was given.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"iter"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// What the ids of one commit may cost, where its source is no Hub.
const (
	maxHashedFiles = 1000 // The smallest that hold no weights are fetched, for their git ids.
	maxHashedBytes = 64 << 20
	maxAskedFiles  = 1000 // Of the others, the source is asked for the SHA-256 of the largest.
)

const (
	lookUpsAtOnce = 16 // For one request.
	lookUpsInAll  = 128
	lookUpLimit   = 5 * time.Second // For one file. The client waits 10 s for a HEAD.
	maxMemos      = 256
	maxMemoIDs    = 50_000 // In all memos.
)

// identify finds the ids of some of m's files, and gives the way to each. An id is a git id, a SHA-256
// or opaque. It fails only if ctx ends, so that a cached model is served while its source is down.
func (m repo) identify(ctx context.Context, files iter.Seq[model.File]) (idOf func(model.File) origin.Checksum, err error) {
	memo := m.server.memos.of(m)
	var sourceDown atomic.Bool
	var group errgroup.Group
	group.SetLimit(lookUpsAtOnce)
	for f := range files {
		if memo.plan[f.Path] == "" {
			continue
		}
		if _, known := m.knownID(memo, f); known {
			continue
		}
		if !m.server.beginLookUp(ctx) {
			break
		}
		group.Go(func() error {
			defer m.server.endLookUp()
			id := m.lookUpID(ctx, f, memo.plan[f.Path], &sourceDown)
			if ctx.Err() == nil {
				memo.keep(f.Path, id)
			}
			return nil
		})
	}
	_ = group.Wait() // No look-up fails.
	idOf = func(f model.File) origin.Checksum {
		id, _ := m.knownID(memo, f)
		return id
	}
	return idOf, context.Cause(ctx)
}

// beginLookUp waits for a turn, and reports whether it came before ctx ended.
func (s *Server) beginLookUp(ctx context.Context) bool {
	select {
	case s.lookUps <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s *Server) endLookUp() { <-s.lookUps }

func (m repo) knownID(memo *memo, f model.File) (origin.Checksum, bool) {
	if f.Digest.Hex != "" {
		return origin.Checksum(f.Digest), true
	}
	if memo.plan[f.Path] == "" {
		return m.opaqueID(f), true
	}
	return memo.get(f.Path)
}

// opaqueID names one version of one file, and is no hash of it. llama.cpp takes only ids of 40
// or 64 digits. With 40, a daemon that has this one as its source would take it for a git id.
func (m repo) opaqueID(f model.File) origin.Checksum {
	return origin.Checksum{Algorithm: origin.Opaque, Hex: fmt.Sprintf("%x", sha256.Sum256([]byte(m.ID(f))))}
}

// lookUpID gives an id of the algorithm, or else an opaque one. Once the source has failed
// one file, the others do not wait for it.
func (m repo) lookUpID(ctx context.Context, f model.File, algorithm string, sourceDown *atomic.Bool) origin.Checksum {
	limit := lookUpLimit
	if sourceDown.Load() {
		limit = 0
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	lookUp := m.server.store.Checksum
	if algorithm == origin.GitBlob {
		lookUp = func(ctx context.Context, p, version string) (*origin.Checksum, error) {
			hash := origin.Checksum{Algorithm: origin.GitBlob}.New(f.Size)
			err := m.server.store.CopyChecked(ctx, hash, p, version)
			return &origin.Checksum{Algorithm: origin.GitBlob, Hex: fmt.Sprintf("%x", hash.Sum(nil))}, err
		}
	}
	id, err := lookUp(ctx, m.Path(f), f.Version)
	if err != nil {
		if !origin.IsPermanent(err) {
			sourceDown.Store(true)
		}
		m.server.log.Debug("a file's hash cannot be had, so its Hub id is opaque", "file", m.Path(f), "cause", err)
		return m.opaqueID(f)
	}
	if id == nil || id.Algorithm != algorithm {
		return m.opaqueID(f)
	}
	return *id
}

// planIDs gives the algorithm to look for, by path. It goes by the listing alone, so that
// every daemon gives the same ids, whatever it has cached.
func planIDs(files []model.File) map[string]string {
	bySize := make([]int32, len(files)) // Indexes, since a tree may have a million files.
	for i := range bySize {
		bySize[i] = int32(i)
	}
	slices.SortFunc(bySize, func(a, b int32) int { return cmp.Or(cmp.Compare(files[a].Size, files[b].Size), cmp.Compare(a, b)) })
	plan := map[string]string{}
	others := bySize[:0]
	var hashedBytes int64
	for _, i := range bySize {
		f := files[i]
		fits := len(plan) < maxHashedFiles && hashedBytes+f.Size <= maxHashedBytes
		if fits && holdsNoWeights(f) {
			plan[f.Path] = origin.GitBlob
			hashedBytes += f.Size
		} else {
			others = append(others, i)
		}
	}
	for _, i := range others[max(0, len(others)-maxAskedFiles):] {
		plan[files[i].Path] = origin.SHA256
	}
	return plan
}

// holdsNoWeights does not trust a large file's name, since ONNX's external data may have any.
// Tokenizers are the large files that are not weights.
func holdsNoWeights(f model.File) bool {
	const small = 6 << 20
	if model.IsWeights(f) {
		return false
	}
	return f.Size <= small || path.Ext(f.Path) == ".json"
}

// A memo holds the ids that the files of one commit have been given.
type memo struct {
	plan map[string]string // See planIDs. It never changes.

	mu  sync.Mutex // Guards ids.
	ids map[string]origin.Checksum
}

func (m *memo) get(file string) (origin.Checksum, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	id, ok := m.ids[file]
	return id, ok
}

// keep records a file's id, unless a second request was faster.
func (m *memo) keep(file string, id origin.Checksum) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ids[file] = cmp.Or(m.ids[file], id)
}

// memos are those of the commits that were last asked for.
type memos struct {
	mu     sync.Mutex  // Guards recent.
	recent []keyedMemo // The latest is last.
}

type keyedMemo struct {
	name, revision string
	size           int // The most ids that it may come to hold.
	get            func() *memo
}

func (ms *memos) of(m repo) *memo {
	if m.Commit() != "" { // A Hub's listing has all the ids that there are.
		return &memo{}
	}
	return ms.touch(m).get()
}

func (ms *memos) touch(m repo) keyedMemo {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	i := slices.IndexFunc(ms.recent, func(k keyedMemo) bool { return k.name == m.Name && k.revision == m.Revision })
	var found keyedMemo
	if i >= 0 {
		found = ms.recent[i]
		ms.recent = slices.Delete(ms.recent, i, i+1)
	} else {
		size := min(len(m.Files), maxHashedFiles+maxAskedFiles)
		found = keyedMemo{m.Name, m.Revision, size, sync.OnceValue(func() *memo {
			return &memo{plan: planIDs(m.Files), ids: map[string]origin.Checksum{}}
		})}
	}
	ms.recent = append(ms.recent, found)
	ids := 0
	for _, k := range ms.recent {
		ids += k.size
	}
	for len(ms.recent) > maxMemos || ids > maxMemoIDs {
		ids -= ms.recent[0].size
		ms.recent = slices.Delete(ms.recent, 0, 1)
	}
	return found
}

// An lfsPointer is what git holds in the place of a file that is known by its SHA-256.
type lfsPointer struct {
	OID         string `json:"oid"`    // The SHA-256, as trees name it,
	SHA256      string `json:"sha256"` // and as model info does.
	Size        int64  `json:"size"`
	PointerSize int    `json:"pointerSize"`
}

// inGit gives the id that git would have for a file, and the pointer if it is one.
func inGit(f model.File, id origin.Checksum) (string, *lfsPointer) {
	if id.Algorithm != origin.SHA256 {
		return id.Hex, nil
	}
	text := fmt.Sprintf("version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n", id.Hex, f.Size)
	hash := origin.Checksum{Algorithm: origin.GitBlob}.New(int64(len(text)))
	fmt.Fprint(hash, text)
	return fmt.Sprintf("%x", hash.Sum(nil)), &lfsPointer{id.Hex, id.Hex, f.Size, len(text)}
}
