package hubserver

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/util/httpjson"
)

const (
	// A download sends a chunk at a time. A few get large ones, which are faster; all could not.
	largeChunk     = 256 << 10
	smallChunk     = 16 << 10
	largeDownloads = 16

	writeLimit = time.Minute // For one chunk, so that a client that has stalled holds no model.
	// keepAliveEvery is how often a byte is sent while a file is checked. The client waits 10 s for one.
	keepAliveEvery = time.Second
)

var (
	largeBuffers = sync.Pool{New: func() any { return new(make([]byte, largeChunk)) }}
	smallBuffers = sync.Pool{New: func() any { return new(make([]byte, smallChunk)) }}
)

// serveFile streams bytes as they arrive. After the first, an error can only cut the
// body short, and the client then resumes.
func (s *Server) serveFile(w http.ResponseWriter, r *http.Request, m repo, name string) error {
	ctx := r.Context()
	f, ok := model.Find(m.Files, name)
	if !ok {
		return missing(entryNotFound, "%s has no file %.200s", m.Name, name)
	}
	idOf, err := m.identify(ctx, slices.Values([]model.File{f}))
	if err != nil {
		return err
	}
	out := &fileReply{w: w, etag: `"` + idOf(f).Hex + `"`, size: f.Size}
	wanted := r.Header.Get("Range")
	ifRange := r.Header.Get("If-Range")
	if ifRange != "" && ifRange != out.etag {
		wanted = ""
	}
	out.off, out.end, out.partial = parseRange(wanted, f.Size)
	if out.partial && out.off >= out.end {
		w.Header().Set("Content-Range", fmt.Sprint("bytes */", f.Size))
		return httpjson.Errorf(http.StatusRequestedRangeNotSatisfiable, "%s has only %d bytes", name, f.Size)
	}
	if r.Method == http.MethodHead || f.Size == 0 {
		out.begin()
		return nil
	}
	err = s.download(ctx, m.Path(f), f.Version, out)
	if !out.begun && isConflict(err) {
		// If the copy failed during this request, the client has none of it, and can have the next.
		err = s.download(ctx, m.Path(f), f.Version, out)
	}
	if !out.begun {
		return err
	}
	if err != nil && !out.abandoned && ctx.Err() == nil {
		s.log.Error("broke off a download", "file", m.Path(f), "cause", err)
	}
	return nil
}

func (s *Server) download(ctx context.Context, p, version string, out *fileReply) error {
	download, err := s.store.Download(ctx, p, version, out.off, out.end)
	if err != nil {
		return err
	}
	defer download.Close()
	buffers := &largeBuffers
	defer s.downloads.Add(-1)
	if s.downloads.Add(1) > largeDownloads {
		buffers = &smallBuffers
	}
	buf := buffers.Get().(*[]byte)
	defer buffers.Put(buf)
	return out.stream(ctx, download, *buf)
}

func isConflict(err error) bool {
	return refusal.Is(err, refusal.Conflict)
}

// A fileReply is bytes [off, end) of a file. Its headers wait for its first byte, so
// that an error before that has a status and a message.
type fileReply struct {
	w              http.ResponseWriter
	etag           string
	off, end, size int64
	partial        bool
	begun          bool
	abandoned      bool // The client has stopped taking bytes.
}

func (r *fileReply) begin() {
	r.begun = true
	h := r.w.Header()
	h.Set("ETag", r.etag)
	h.Set("Accept-Ranges", "bytes")
	h.Set("Content-Type", "application/octet-stream")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Content-Length", strconv.FormatInt(r.end-r.off, 10))
	if r.partial {
		h.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", r.off, r.end-1, r.size))
		r.w.WriteHeader(http.StatusPartialContent)
	}
}

func (r *fileReply) send(download *store.Download, p []byte) error {
	err := download.HandOut()
	if err != nil {
		return err
	}
	if !r.begun {
		r.begin()
	}
	control := http.NewResponseController(r.w)
	_ = control.SetWriteDeadline(time.Now().Add(writeLimit)) // If it has closed, the write says so.
	defer func() { _ = control.SetWriteDeadline(time.Time{}) }()
	_, err = r.w.Write(p)
	if err == nil {
		err = control.Flush()
	}
	r.abandoned = err != nil
	return err
}

func (r *fileReply) stream(ctx context.Context, download *store.Download, buf []byte) error {
	chunk := int64(len(buf))
	lastChunk := max(r.off, r.end-chunk)
	for at := r.off; at < lastChunk; {
		part := buf[:min(chunk-at%chunk, lastChunk-at)]
		err := download.Read(ctx, part)
		if err != nil {
			return err
		}
		err = r.send(download, part)
		if err != nil {
			return err
		}
		at += int64(len(part))
	}
	last := buf[:r.end-lastChunk]
	err := download.Read(ctx, last)
	if err != nil {
		return err
	}
	if r.end < r.size {
		return r.send(download, last)
	}
	return r.sendVerified(ctx, download, last)
}

// sendVerified sends the end of a file once the file has passed its check. That may take
// minutes, so meanwhile it sends single bytes of it, but never the last.
func (r *fileReply) sendVerified(ctx context.Context, download *store.Download, last []byte) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	verdict := make(chan error, 1)
	go func() { verdict <- download.Verify(ctx) }()
	keepAlive := time.NewTicker(keepAliveEvery)
	defer keepAlive.Stop()
	for len(last) > 1 {
		select {
		case err := <-verdict:
			if err != nil {
				return err
			}
			return r.send(download, last)
		case <-keepAlive.C:
		}
		err := r.send(download, last[:1])
		if err != nil {
			cancel(err)
			<-verdict // The download must not be closed under Verify.
			return err
		}
		last = last[1:]
	}
	err := <-verdict
	if err != nil {
		return err
	}
	return r.send(download, last)
}

// parseRange reads one range of bytes. Any other header means the whole file, as HTTP allows.
func parseRange(header string, size int64) (off, end int64, partial bool) {
	spec, isBytes := strings.CutPrefix(header, "bytes=")
	from, to, isRange := strings.Cut(spec, "-")
	first, firstErr := strconv.ParseUint(from, 10, 62)
	last, lastErr := strconv.ParseUint(to, 10, 62)
	switch {
	case !isBytes || !isRange:
	case from == "" && lastErr == nil:
		return max(0, size-int64(last)), size, true
	case firstErr == nil && to == "":
		return int64(first), size, true
	case firstErr == nil && lastErr == nil && first <= last:
		return int64(first), min(int64(last)+1, size), true
	}
	return 0, size, false
}
