package client

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"stoke.dev/stoke/api"
)

// A Run is an engine's start, until Ready or Close.
type Run struct {
	api.Run
	conn net.Conn
}

// Run declares that an engine is about to load a model, which starts its fetch.
func (n *Node) Run(ctx context.Context, req api.RunRequest) (*Run, error) {
	run := &Run{}
	var err error
	run.conn, _, err = n.lease(ctx, "/v1/run", req, &run.Run)
	if err != nil {
		return nil, err
	}
	return run, nil
}

// Ready ends the start, and has its time counted in placement. warm says that it had a start cache.
func (r *Run) Ready(warm bool) error {
	defer r.conn.Close()
	line := "ready cold\n"
	if warm {
		line = "ready warm\n"
	}
	_, err := io.WriteString(r.conn, line)
	return err
}

// Close ends the start, and counts nothing.
func (r *Run) Close() error { return r.conn.Close() }

// RestoreStartCache gives the caller's start cache as a tar file. It is whole only if it can be read to its end.
func (n *Node) RestoreStartCache(ctx context.Context, req api.RunRequest) (api.RestoredStartCache, io.ReadCloser, error) {
	var about api.RestoredStartCache
	resp, err := n.ask(ctx, "/v1/start-cache/restore", req)
	if err != nil {
		return about, nil, err
	}
	if err := json.Unmarshal([]byte(resp.Header.Get(api.StartCacheHeader)), &about); err != nil {
		resp.Body.Close()
		return about, nil, fmt.Errorf("read the header %s: %w", api.StartCacheHeader, err)
	}
	return about, resp.Body, nil
}

// SaveStartCache replaces the caller's start cache with a tar file.
func (n *Node) SaveStartCache(ctx context.Context, req api.SaveRequest, bundle io.Reader) (saved api.StartCache, err error) {
	query := url.Values{
		"model": {req.Model}, "key": {req.Key}, "program": {req.Program}, "sha256": {req.SHA256}, "generation": {strconv.Itoa(req.Generation)},
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, n.base+"/v1/start-cache/save?"+query.Encode(), bundle)
	if err != nil {
		return saved, err
	}
	post.ContentLength = req.Bytes
	post.Header.Set("Content-Type", "application/x-tar")
	resp, err := n.do(post)
	if err != nil {
		return saved, err
	}
	defer resp.Body.Close()
	err = json.NewDecoder(resp.Body).Decode(&saved)
	return saved, err
}

// EvictStartCaches removes a model's start caches, and leaves its weights.
func (n *Node) EvictStartCaches(ctx context.Context, name string) (api.Evicted, error) {
	return call[api.Evicted](ctx, &n.conn, "/v1/evict", api.ModelRequest{Model: name, StartCaches: true})
}
