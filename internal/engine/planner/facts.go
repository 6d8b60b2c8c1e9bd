package planner

// What the daemon parses for itself: headers, shard indexes and refs.

import (
	"context"
	"io"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/weights"
)

const (
	factsAtOnce = 8
	maxRefBytes = 256
)

// A scanResult says why a parser failed, if it did.
type scanResult struct {
	unavailable error // The bytes could not be had.
	malformed   error // They could, and the parser refused them.
}

// scan runs a parser over the start of a file.
func (p *Planner) scan(ctx context.Context, h *object.Handle, parse func(io.Reader) error) scanResult {
	// Wait for the first bytes before taking a turn, so that many shards' round trips overlap.
	hold, err := h.Await(ctx, 0, min(h.File.Size, 64<<10), nil)
	if err != nil {
		return scanResult{unavailable: err}
	}
	defer hold.Release()
	turn := p.parsingTurns(h.File.Revision.Source)
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return scanResult{unavailable: ctx.Err()}
	}
	in := h.Scan(ctx)
	defer in.Close()
	err = parse(in)
	if in.Err() != nil {
		return scanResult{unavailable: in.Err()}
	}
	return scanResult{malformed: err}
}

// parsingTurns bounds the headers being parsed, and so their memory. A parser waits for bytes
// during its turn, so each source has turns of its own.
func (p *Planner) parsingTurns(source string) chan struct{} {
	const parsersPerSource = 2
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.parsing[source] == nil {
		p.parsing[source] = make(chan struct{}, parsersPerSource)
	}
	return p.parsing[source]
}

// parseHeader finds where tensor data starts. A bad header costs only the knowledge of what belongs with the file.
func (p *Planner) parseHeader(ctx context.Context, h *object.Handle, format weights.Format) *header {
	f := h.File
	var parsed *weights.Header
	result := p.scan(ctx, h, func(in io.Reader) (err error) {
		parsed, err = weights.Parse(format, in, f.Size)
		return err
	})
	if result.malformed != nil {
		p.Log.Warn("a weights header is bad; the file is served as it is, and its checkpoint is not prefetched",
			"file", f.MountPath(), "cause", result.malformed)
	}
	if result.malformed != nil || result.unavailable != nil {
		return &header{hasTensors: true, sound: result.malformed == nil}
	}
	isNamedAsPart := model.SetName(f.Path) != f.Path
	isUnsplit := format == weights.GGUF && parsed.Parts == 1 && isNamedAsPart
	if isUnsplit && !f.Revision.History().Facts.Unsplit[f.Path] {
		p.learn(f.Revision, func(facts model.Facts) { facts.Unsplit[f.Path] = true })
	}
	return &header{dataStart: parsed.DataStart, hasTensors: len(parsed.Tensors) > 0, sound: true}
}

// learn adds to a revision's facts, which may change what its pins mean.
func (p *Planner) learn(r *revision.Revision, change func(model.Facts)) {
	r.Learn(change)
	p.Space.Follow(r.Name)
}

// ReadFacts reads the indexes and headers that the answer to a choice depends on.
func (p *Planner) ReadFacts(ctx context.Context, r *revision.Revision, c model.Choice) error {
	for {
		unread := r.Unread(c)
		if len(unread) == 0 {
			return nil
		}
		var group errgroup.Group
		group.SetLimit(factsAtOnce)
		for _, f := range unread {
			group.Go(func() error { return p.readFact(ctx, r.File(f)) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
}

// readFact learns from a shard index, a GGUF header or a ref, unless that is known.
// It fails only if the bytes cannot be had. A bad file leaves it to the names.
func (p *Planner) readFact(ctx context.Context, f revision.File) error {
	if f.Revision.History().Facts.Knows(f.Path) {
		return nil
	}
	h, err := p.Objects.Open(f)
	if err != nil {
		return err
	}
	defer h.Close()

	var record func(model.Facts)
	result := p.scan(ctx, h, func(in io.Reader) (err error) {
		record, err = parseFact(in, f.File)
		return err
	})
	if result.unavailable != nil {
		return result.unavailable
	}
	if result.malformed != nil && model.IsIndex(f.Path) {
		p.Log.Warn("a shard index is bad; shards are grouped by their names", "file", f.MountPath(), "cause", result.malformed)
	}
	p.learn(f.Revision, record)
	return nil
}

// parseFact gives the change to the facts that f makes, even with an error.
func parseFact(in io.Reader, f model.File) (func(model.Facts), error) {
	switch {
	case model.IsIndex(f.Path):
		shards, err := weights.ParseIndex(in)
		return func(facts model.Facts) { facts.Indexes[f.Path] = shards }, err
	case model.IsWeights(f):
		header, err := weights.Parse(weights.GGUF, in, f.Size)
		return func(facts model.Facts) { facts.Unsplit[f.Path] = err == nil && header.Parts == 1 }, err
	}
	text, err := io.ReadAll(io.LimitReader(in, maxRefBytes))
	return func(facts model.Facts) { facts.Refs[f.Path] = string(text) }, err
}
