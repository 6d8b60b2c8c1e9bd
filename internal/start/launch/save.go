package launch

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/start/bundle"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	stillFor  = 2 * time.Second // A running engine's folder must not change for this long before it is saved,
	mostWaits = 30              // and is given so many tries at that.
	saveLimit = 5 * time.Minute

	// maxGenerations stops a start cache from growing at every start, as when the engine's own key has a pod's address in it.
	maxGenerations = 8
	maxProgramName = 64
)

// looks are the pauses before each look at a ready engine's folder. Some kernels are compiled only for a request.
var looks = []time.Duration{0, time.Minute, 10 * time.Minute}

// saveWhileRunning follows an engine that has just become ready.
func (c *startCache) saveWhileRunning(ctx context.Context, engine *process) {
	c.folder.markReady()
	for _, pause := range looks {
		if pause > 0 && !backoff.Sleep(engine.running, pause) {
			return
		}
		listing, err := c.listWhenStill(engine)
		c.save(ctx, listing, err)
	}
}

// listWhenStill lists the folder until it is twice the same. An engine's orderly end cuts the wait short.
func (c *startCache) listWhenStill(engine *process) (bundle.Listing, error) {
	before, err := c.list()
	for range mostWaits {
		if err == nil && fingerprint(before.Entries) == c.folder.kept().Fingerprint {
			return before, nil
		}
		isRunning := backoff.Sleep(engine.running, stillFor)
		if !isRunning && engine.hasDied {
			return bundle.Listing{}, errors.New("the engine died, and may have left a file half written")
		}
		after, afterErr := c.list()
		isSame := err == nil && fingerprint(before.Entries) == fingerprint(after.Entries)
		if !errors.Is(afterErr, bundle.ErrChanged) && (isSame || afterErr != nil) {
			return after, afterErr
		}
		if !isRunning {
			break
		}
		before, err = after, afterErr
	}
	return bundle.Listing{}, errors.New("the engine was still writing to it")
}

// saveAtExit follows a command that has ended well.
func (c *startCache) saveAtExit(ctx context.Context) {
	c.folder.markReady()
	listing, err := c.list()
	c.save(ctx, listing, err)
}

// save gives each cause of a failure once.
func (c *startCache) save(ctx context.Context, listing bundle.Listing, err error) {
	if err == nil {
		c.tellCompiled(listing.Entries)
		err = c.saveIfChanged(ctx, listing)
	}
	if err != nil && err.Error() != c.lastCause {
		c.lastCause = err.Error()
		c.events.say(Event{Event: NotSaved, Text: "start cache: not saved: " + c.lastCause})
	}
}

// tellCompiled is the only sign that an engine's own key has missed.
func (c *startCache) tellCompiled(now []bundle.Entry) {
	if c.hasTold {
		return
	}
	c.hasTold = true
	before := map[bundle.Entry]bool{}
	for _, e := range c.atStart {
		before[contentOf(e)] = true
	}
	added := slices.DeleteFunc(slices.Clone(now), func(e bundle.Entry) bool {
		return e.Mode.IsDir() || isBytecode(e.Path) || before[contentOf(e)]
	})
	told := Event{Event: Compiled}
	told.Files, told.Bytes = measure(added)
	switch {
	case len(added) == 0:
		told.Text = "the engine compiled nothing"
	case c.generation == 0:
		told.Text = "the engine compiled " + sizeOf(told)
	default:
		told.Text = fmt.Sprintf("the engine compiled anyway: %s, such as %q", sizeOf(told), added[0].Path)
	}
	c.events.say(told)
}

// contentOf leaves out what a restore may change.
func contentOf(e bundle.Entry) bundle.Entry {
	return bundle.Entry{Path: e.Path, Size: e.Size, ModTime: e.ModTime, Link: e.Link}
}

// fingerprint stands for a folder's files.
func fingerprint(entries []bundle.Entry) uint64 {
	hash := xxhash.New()
	for _, e := range entries {
		if !e.Mode.IsDir() {
			fmt.Fprintln(hash, contentOf(e))
		}
	}
	return hash.Sum64()
}

func (c *startCache) saveIfChanged(ctx context.Context, listing bundle.Listing) error {
	now := kept{fingerprint(listing.Entries), c.generation + 1}
	switch {
	case now.Fingerprint == c.folder.kept().Fingerprint:
		return nil
	case c.folder.hasUnreadyReplica():
		return errors.New("a replica that shares its folder is still starting, or died in its start")
	case now.Generation > maxGenerations:
		return fmt.Errorf("%d starts have added to it already; see what the engine's own key has that changes, "+
			"and begin again with `stoke evict --start-caches`", maxGenerations)
	}
	if err := c.send(ctx, listing.Entries, now.Generation); err != nil {
		return err
	}
	c.folder.noteKept(now)

	saved := Event{Event: Saved}
	saved.Files, saved.Bytes = measure(listing.Entries)
	saved.Text = "start cache: saved " + sizeOf(saved)
	if left := listing.LeftOut; len(left) > 0 {
		saved.Text += fmt.Sprintf(", without %d that lead out of it or are too long, such as %.80q", len(left), left[0])
	}
	c.events.say(saved)
	return nil
}

// send packs the folder twice, since the daemon needs its hash and size first. So a change between the two is refused too.
func (c *startCache) send(ctx context.Context, entries []bundle.Entry, generation int) error {
	hash := sha256.New()
	var size byteCounter
	if err := bundle.Pack(io.MultiWriter(hash, &size), c.folder.path, entries); err != nil {
		return err
	}
	request := api.SaveRequest{
		RunRequest: c.request, Program: strings.ToValidUTF8(c.program[:min(len(c.program), maxProgramName)], ""),
		SHA256: hex.EncodeToString(hash.Sum(nil)), Bytes: int64(size), Generation: generation,
	}

	body, out := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		buffered := bufio.NewWriterSize(out, 256<<10)
		err := errors.Join(bundle.Pack(buffered, c.folder.path, entries), buffered.Flush())
		out.CloseWithError(err)
		packed <- err
	}()
	ctx, cancel := context.WithTimeout(ctx, saveLimit)
	defer cancel()
	_, err := c.node.SaveStartCache(ctx, request, body)
	body.Close()
	if errors.Is(<-packed, bundle.ErrChanged) {
		return bundle.ErrChanged
	}
	return err
}

type byteCounter int64

func (c *byteCounter) Write(p []byte) (int, error) {
	*c += byteCounter(len(p))
	return len(p), nil
}
