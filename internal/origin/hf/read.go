package hf

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	repo, _, _, _ := s.split(obj.Key)
	header := http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", off, off+n-1)}}
	for refused := (*link)(nil); ; {
		l, found, err := s.link(ctx, obj, refused)
		if err != nil {
			return nil, err
		}
		resp, err := s.get(ctx, repo, found.url, header)
		if err != nil {
			return nil, s.vanished(obj, err)
		}
		if resp.StatusCode/100 == 2 {
			s.mu.Lock()
			l.worked = true
			s.mu.Unlock()
			if err := checkRange(resp, obj, off, n); err != nil {
				resp.Body.Close()
				return nil, err
			}
			return origin.Exactly(resp.Body, n), nil
		}
		failure := refusal(obj.Key, resp)
		if !failure.Final {
			return nil, failure
		}
		// The link may only have expired. If its successor is refused too, that is the answer.
		s.mu.Lock()
		lasting := l.renewal && !l.worked
		if lasting {
			l.err = failure
			l.answered = time.Now()
		}
		s.mu.Unlock()
		if lasting {
			return nil, failure
		}
		refused = l
	}
}

func (s *Source) get(ctx context.Context, repo string, u *url.URL, header http.Header) (*http.Response, error) {
	if s.isHub(u) {
		resp, err := s.ask(ctx, call{repo: repo, bucket: fileCalls, method: http.MethodGet, header: header}, u)
		if err != nil {
			return nil, err
		}
		u, err = resp.Location()
		if resp.StatusCode < 300 || err != nil {
			return resp, nil
		}
		resp.Body.Close()
	}
	resp, err := s.cdn.Do(newRequest(ctx, http.MethodGet, u, header))
	if err != nil {
		return nil, unreachable(ctx, repo, u, err)
	}
	return resp, nil
}

// checkRange proves that the reply is of a file of this size, and begins at off.
func checkRange(resp *http.Response, obj origin.Object, off, n int64) error {
	where := obj.Key + " at " + resp.Request.URL.Host
	wrong := &origin.Error{Cause: where + ": the server did not send the range asked for; check any proxy before it"}
	if resp.StatusCode == http.StatusPartialContent {
		var first, last, size int64
		_, err := fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &size)
		switch {
		case err != nil || size != obj.Size || first > off:
			return wrong
		case first < off:
			return origin.NoRanges(where, obj)
		}
		return nil
	}
	content, _ := splitVersion(obj.Version)
	chunked := resp.ContentLength < 0 && (content.Hex != "" || obj.Size <= 1<<20) // Its hash will tell.
	switch {
	case resp.ContentLength != obj.Size && !chunked:
		return wrong
	case n != obj.Size:
		return origin.NoRanges(where, obj)
	}
	return nil
}

// Checksum implements origin.Source. It needs a request only for a file that was listed without its hash.
func (s *Source) Checksum(ctx context.Context, obj origin.Object) (*origin.Checksum, error) {
	content, _ := splitVersion(obj.Version)
	if content.New(0) != nil {
		return &content, nil
	}
	_, found, err := s.link(ctx, obj, nil)
	if err != nil || found.sha256 == "" {
		return nil, err
	}
	return &origin.Checksum{Algorithm: origin.SHA256, Hex: found.sha256}, nil
}
