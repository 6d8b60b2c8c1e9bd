package launch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"syscall"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/start/bundle"
	"stoke.dev/stoke/internal/util/units"
)

// A startCache is one replica's, from its restore to its last save.
type startCache struct {
	node      *client.Node
	request   api.RunRequest
	program   string
	variables []variable
	events    *eventLog

	folder     *folder
	generation int            // Of the saving that the engine began with, or 0.
	atStart    []bundle.Entry // What the folder had then.
	hasTold    bool           // What the engine compiled.
	lastCause  string         // Why the last save did not happen.
}

// open fills the folder, or joins the replicas that have it. A start cache that cannot be had whole is a miss.
func (c *startCache) open(ctx context.Context, tempDir, id string) (found Event, err error) {
	found = Event{StartCache: Shared, Text: "start cache: shared with a replica that is running here"}
	c.folder, err = joinFolder(ctx, tempDir, id, func(f *folder) (err error) {
		found, err = c.restore(ctx, f)
		if err != nil {
			return err
		}
		f.noteKept(kept{fingerprint(c.atStart), c.generation})
		return makeFolders(c.variables, f.path)
	})
	if err != nil {
		return found, err
	}
	if found.StartCache == Shared {
		c.generation = c.folder.kept().Generation
		listing, _ := c.list() // If the other is writing, this start seems to compile more than it does.
		c.atStart = listing.Entries
	}
	go c.folder.sweep()
	return found, nil
}

func (c *startCache) restore(ctx context.Context, f *folder) (Event, error) {
	began := time.Now()
	about, body, err := c.node.RestoreStartCache(ctx, c.request)
	if err == nil {
		defer body.Close()
		c.atStart, err = bundle.Unpack(bufio.NewReaderSize(body, 256<<10), f.path)
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) { // The engine could not write there either.
		return Event{}, fmt.Errorf("%s has no room for it; choose another --temp-dir", f.path)
	}
	if err != nil {
		c.atStart = nil
		return Event{StartCache: Miss, Text: "start cache: miss; " + explainMiss(ctx, err)}, f.reset()
	}

	c.generation = about.Generation
	found := Event{StartCache: Hit, Peer: about.Peer}
	found.Files, found.Bytes = measure(c.atStart)
	from := "this node"
	if about.Peer != "" {
		from = "the node " + about.Peer
	}
	found.Text = fmt.Sprintf("start cache: hit; %s from %s, in %.2f s", sizeOf(found), from, time.Since(began).Seconds())
	return found, nil
}

func explainMiss(ctx context.Context, err error) string {
	refusal, isRefusal := errors.AsType[*api.Error](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx).Error()
	case isRefusal && refusal.Status == http.StatusNotFound:
		return refusal.Message
	case errors.Is(err, io.ErrUnexpectedEOF):
		return "it was damaged, or the daemon stopped; the daemon's log says which"
	}
	return "it could not be restored: " + err.Error()
}

func (c *startCache) list() (bundle.Listing, error) {
	return bundle.List(c.folder.path, isWorthKeeping)
}

func measure(entries []bundle.Entry) (files int, bytes int64) {
	for _, e := range entries {
		if e.Mode.Type() != fs.ModeDir {
			files++
			bytes += e.Size
		}
	}
	return files, bytes
}

func sizeOf(e Event) string {
	if e.Files == 1 {
		return units.Size(e.Bytes) + " in 1 file"
	}
	return fmt.Sprintf("%s in %d files", units.Size(e.Bytes), e.Files)
}
