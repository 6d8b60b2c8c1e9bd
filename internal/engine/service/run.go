package service

// What `stoke run` asks for: a declared load, and start caches.
//
// A start cache is code, and whoever restores one runs it. So its ID is made here, from who the caller
// is. A caller can name no start cache but those that it could have written itself.

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/start/bundle"
)

const (
	maxGeneration = 1 << 20
	bundleCost    = 2 << 20 // The memory of one save or restore: a block, or a tar header.
)

// A Runner is who starts an engine: a local user, with a token or not, or a volume's pod.
type Runner struct {
	Caller tenant.Caller
	User   uint32
	Token  string
	Volume string // If set, the rest is ignored.
}

// A slot is the one start cache that a runner may restore and save under a key.
type slot struct {
	api.StartCache       // Without a saving.
	refused        error // Why it may have none.
}

// admitRunner gives the path of the model that a runner names. For a pod it also sets the caller, and gives the namespace.
func (s *Service) admitRunner(ctx context.Context, who *Runner, req api.RunRequest) (name, namespace string, err error) {
	if err := checkWord("key", req.Key); err != nil {
		return "", "", err
	}
	if who.Volume == "" {
		name, err = s.name(ctx, who.Caller, tenant.Reader, req.Model)
		return name, "", err
	}
	volume, name, err := s.Pod(who.Volume).resolve(req.Model)
	if err != nil {
		return "", "", err
	}
	*who = Runner{Caller: s.callerOf(volume.Namespace)}
	return name, volume.Namespace, s.authorize(ctx, who.Caller, tenant.Reader, name)
}

func (s *Service) slotOf(who Runner, namespace string, named store.Named, key string) slot {
	payer := s.opts.Tenants().Acting(who.Caller, named.Model)
	if who.Token != "" && !who.Caller.In(tenant.Operator, payer.Name) {
		return slot{refused: errorf(Forbidden, "a reader's token cannot have one, since it is code; use an operator's token, or none")}
	}
	id := sha256.Sum256(fmt.Appendf(nil, "%q %q %d %q %q %q", payer.Name, namespace, who.User, who.Token, named.Exact, key))
	return slot{StartCache: api.StartCache{
		Model: named.Model, Revision: named.Revision, ID: hex.EncodeToString(id[:20]),
		Tenant: shownTenant(payer.Name), Namespace: namespace, User: who.User,
	}}
}

func (s *Service) findSlot(ctx context.Context, who Runner, req api.RunRequest) (api.StartCache, error) {
	name, namespace, err := s.admitRunner(ctx, &who, req)
	if err != nil {
		return api.StartCache{}, err
	}
	named, err := s.store.Named(ctx, name)
	if err != nil {
		return api.StartCache{}, classify(err)
	}
	found := s.slotOf(who, namespace, named, req.Key)
	if found.refused != nil {
		return api.StartCache{}, found.refused
	}
	return found.StartCache, s.opts.ReserveWork.take(ctx, bundleCost)
}

// A Run is an engine's start, until End.
type Run struct {
	Answer api.Run
	*store.Run
}

// BeginRun declares an engine's load, and starts to fetch its weights.
func (s *Service) BeginRun(ctx context.Context, who Runner, req api.RunRequest) (*Run, error) {
	name, namespace, err := s.admitRunner(ctx, &who, req)
	if err != nil {
		return nil, err
	}
	run, err := s.store.Run(ctx, name)
	if err != nil {
		return nil, classify(err)
	}
	isPublished := func(r gpuload.Resident) bool {
		return r.Model == run.Model && r.Revision == run.Revision && r.Variant != "" && r.Namespace == namespace && !r.External
	}
	if !slices.ContainsFunc(s.memory.Residents(), isPublished) { // An engine that attaches reads no weights.
		run.Preload()
	}

	found := s.slotOf(who, namespace, run.Named, req.Key)
	answer := api.Run{Model: run.Model, Revision: run.Revision, Exact: run.Exact, Outdated: run.Outdated, StartCache: found.ID}
	if found.refused != nil {
		answer.NoStartCache = found.refused.Error()
	}
	if mount := s.opts.Daemon.Mount(); namespace == "" && mount.Mode != api.ModeNone {
		answer.Path = path.Join(mount.Path, name)
	}
	return &Run{answer, run}, nil
}

// RestoreStartCache opens the runner's start cache, which may first come from a peer.
func (s *Service) RestoreStartCache(ctx context.Context, who Runner, req api.RunRequest) (*store.Bundle, error) {
	c, err := s.findSlot(ctx, who, req)
	if err != nil {
		return nil, err
	}
	found, err := s.store.OpenStartCache(ctx, c.Model, c.ID)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errorf(NotFound, "none has been saved for this revision, command, software and hardware%s", s.opts.NoStartCachePeers)
	}
	return found, classify(err)
}

// SaveStartCache replaces the runner's start cache, if body is a whole and well-formed bundle.
func (s *Service) SaveStartCache(ctx context.Context, who Runner, req api.SaveRequest, body io.Reader) (api.StartCache, error) {
	if err := checkSave(req); err != nil {
		return api.StartCache{}, err
	}
	c, err := s.findSlot(ctx, who, req.RunRequest)
	if err != nil {
		return api.StartCache{}, err
	}
	c.Program = req.Program
	c.SHA256 = req.SHA256
	c.Bytes = req.Bytes
	c.Generation = req.Generation
	c.Saved = time.Now().UTC()
	err = s.store.SaveStartCache(ctx, c, body, func(in io.Reader) error { return checkBundle(in, req) })
	return c, classify(err)
}

func checkSave(req api.SaveRequest) error {
	if req.Bytes > bundle.MaxBytes {
		return errorf(TooLarge, "%v", bundle.ErrTooLarge)
	}
	sum, err := hex.DecodeString(req.SHA256)
	isDigest := err == nil && len(sum) == sha256.Size
	if !isDigest || req.Bytes <= 0 || req.Generation < 1 || req.Generation > maxGeneration {
		return errorf(Invalid, "a start cache needs a Content-Length, its sha256 in hex, and a generation from 1")
	}
	return checkWord("program", req.Program)
}

func checkBundle(in io.Reader, req api.SaveRequest) error {
	hash := sha256.New()
	err := bundle.Check(io.TeeReader(in, hash))
	if _, isLimit := errors.AsType[*bundle.LimitError](err); isLimit {
		return errorf(TooLarge, "%v", err)
	}
	if err != nil {
		return errorf(Invalid, "the start cache is refused: %v", err)
	}
	if hex.EncodeToString(hash.Sum(nil)) != req.SHA256 {
		return errorf(Invalid, "the start cache does not match its sha256; send it again")
	}
	return nil
}
