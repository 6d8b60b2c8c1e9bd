package hubserver

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/model"
)

const (
	chunk      = 256 << 10
	writeLimit = time.Minute // For one chunk, so that a client that has stalled holds no model.
	// vetLimit is how long the last chunk waits for the file's checksum. The client waits 10 s.
	vetLimit = 8 * time.Second
)

var buffers = sync.Pool{New: func() any { return new([chunk]byte) }}

// serveFile streams bytes as they arrive. After the first, an error can only cut the
// body short, and the client then resumes.
func (s *Server) serveFile(w http.ResponseWriter, r *http.Request, m repo, name string) error {
	f, ok := model.Find(m.Files, name)
	if !ok {
		return missing(entryNotFound, "%s has no file %.200s", m.Name, name)
	}
	etag, h := `"`+m.etag(f)+`"`, w.Header()
	wanted := r.Header.Get("Range")
	if same := r.Header.Get("If-Range"); same != "" && same != etag {
		wanted = ""
	}
	off, end, partial := parseRange(wanted, f.Size)
	if partial && off >= end {
		h.Set("Content-Range", fmt.Sprint("bytes */", f.Size))
		return httpjson.Errorf(http.StatusRequestedRangeNotSatisfiable, "%s has only %d bytes", name, f.Size)
	}
	begin := sync.OnceFunc(func() {
		h.Set("ETag", etag)
		h.Set("Accept-Ranges", "bytes")
		h.Set("Content-Type", "application/octet-stream")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Content-Length", strconv.FormatInt(end-off, 10))
		if partial {
			h.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", off, end-1, f.Size))
			w.WriteHeader(http.StatusPartialContent)
		}
	})
	if r.Method == http.MethodHead || f.Size == 0 {
		begin()
		return nil
	}
	file, err := s.Store.Open(r.Context(), m.Path(f), f.Version)
	if err != nil {
		return err
	}
	defer file.Close()
	buf, control := buffers.Get().(*[chunk]byte), http.NewResponseController(w)
	defer buffers.Put(buf)
	defer func() { _ = control.SetWriteDeadline(time.Time{}) }()
	for at := off; at < end; {
		part := buf[:min(chunk-at%chunk, end-at)]
		if err = file.ReadAt(r.Context(), part, at); err == nil && at+int64(len(part)) == f.Size && end-off > chunk {
			ctx, cancel := context.WithTimeout(r.Context(), vetLimit)
			err = file.Vet(ctx)
			if cancel(); errors.Is(err, context.DeadlineExceeded) {
				err = nil
			}
		}
		if err != nil && at == off {
			return err
		} else if err != nil {
			if r.Context().Err() == nil {
				s.Log.Error("broke off a download", "file", m.Path(f), "cause", err)
			}
			return nil
		}
		begin()
		_ = control.SetWriteDeadline(time.Now().Add(writeLimit)) // If it has closed, the write says so.
		if _, err := w.Write(part); err != nil || control.Flush() != nil {
			return nil
		}
		at += int64(len(part))
	}
	return nil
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
