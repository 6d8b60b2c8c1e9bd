package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"stoke.dev/stoke/api"
)

// A Node is the control API of one daemon. It is safe for concurrent use.
type Node struct {
	conn
	socket string
}

// NewNode returns the client of the daemon at a Unix socket. It does not connect yet.
func NewNode(socket string) *Node {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	return &Node{socket: socket, conn: conn{
		http: &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}},
		base: "http://stoke",
		unreachable: func(err error) error {
			if errors.Is(err, fs.ErrPermission) {
				return fmt.Errorf("this user may not use the daemon's socket %s; run as the daemon's user", socket)
			}
			return fmt.Errorf("no daemon answers at %s (%w); start `stoke serve`, or pass its --socket", socket, err)
		},
	}}
}

// WithToken returns a client that calls with a bearer token, and not as this process's user.
func (n *Node) WithToken(token string) *Node {
	other := *n
	other.token = token
	return &other
}

// Usage gives what each tenant has used of the node.
func (n *Node) Usage(ctx context.Context, req api.UsageRequest) (api.Usage, error) {
	query := url.Values{"since": {req.Since}, "until": {req.Until}, "daily": {strconv.FormatBool(req.Daily)}}
	return call[api.Usage](ctx, &n.conn, "/v1/usage?"+query.Encode(), nil)
}

// Status gives the node's totals and transfers.
func (n *Node) Status(ctx context.Context) (api.Status, error) {
	return call[api.Status](ctx, &n.conn, "/v1/status", nil)
}

// Models lists what is cached or pinned. With a name it gives that model, cached
// or not, and the cached ones under it.
func (n *Node) Models(ctx context.Context, name string) ([]api.Model, error) {
	list, err := call[api.Models](ctx, &n.conn, "/v1/models?model="+url.QueryEscape(name), nil)
	return list.Models, err
}

// Contents lists every cached revision, checkpoint and start cache.
func (n *Node) Contents(ctx context.Context) (api.Contents, error) {
	return call[api.Contents](ctx, &n.conn, "/v1/contents", nil)
}

// Pull returns once the model is there. progress, which may be nil, is called as
// it arrives. Ending ctx ends the pull, and keeps what has been fetched.
func (n *Node) Pull(ctx context.Context, req api.ModelRequest, progress func(api.Model)) (api.Model, error) {
	pulled, err := n.PullFiles(ctx, api.PullRequest{ModelRequest: req}, func(event api.PullEvent) {
		if progress != nil && event.Model.Model != "" {
			progress(event.Model)
		}
	})
	return pulled.Model, err
}

// PullFiles is Pull with patterns and dry runs, and also says what was left out. An
// event that has only a Notice may come before the model is known.
func (n *Node) PullFiles(ctx context.Context, req api.PullRequest, progress func(api.PullEvent)) (api.Pulled, error) {
	body, err := n.send(ctx, "/v1/pull", req)
	if err != nil {
		return api.Pulled{}, err
	}
	defer body.Close()
	for events := json.NewDecoder(body); ; {
		var event struct {
			api.PullEvent
			Files   []api.File    `json:"files"`
			LeftOut []api.LeftOut `json:"left_out"`
		}
		if err := events.Decode(&event); err != nil {
			return api.Pulled{}, fmt.Errorf("the pull broke off (%w); run it again to resume", err)
		}
		if progress != nil {
			progress(event.PullEvent)
		}
		if event.Error != "" {
			return api.Pulled{Model: event.Model}, &api.Error{Message: event.Error, Status: http.StatusBadGateway}
		}
		if event.Done {
			return api.Pulled{Model: event.Model, Files: event.Files, LeftOut: event.LeftOut}, nil
		}
	}
}

// Pin protects a model from eviction, without fetching it.
func (n *Node) Pin(ctx context.Context, req api.ModelRequest) (api.Model, error) {
	return call[api.Model](ctx, &n.conn, "/v1/pin", req)
}

// Unpin releases a model's pins.
func (n *Node) Unpin(ctx context.Context, name string) (api.Model, error) {
	return call[api.Model](ctx, &n.conn, "/v1/unpin", api.ModelRequest{Model: name})
}

// Evict removes a model from the cache.
func (n *Node) Evict(ctx context.Context, name string) (api.Evicted, error) {
	return call[api.Evicted](ctx, &n.conn, "/v1/evict", api.ModelRequest{Model: name})
}

// Use makes a plain name mean one revision, once that is fetched and pinned; or has it follow its source again.
func (n *Node) Use(ctx context.Context, req api.UseRequest) (api.Model, error) {
	return call[api.Model](ctx, &n.conn, "/v1/use", req)
}

// Prune evicts outdated revisions, and what has lain unused.
func (n *Node) Prune(ctx context.Context, req api.PruneRequest) (api.Pruned, error) {
	return call[api.Pruned](ctx, &n.conn, "/v1/prune", req)
}

// Drain takes the node out of placement, and returns when others have copied what only it holds, or have failed to.
func (n *Node) Drain(ctx context.Context, req api.DrainRequest) (api.Drained, error) {
	return call[api.Drained](ctx, &n.conn, "/v1/drain", req)
}

// Starts gives the recent starts, the latest first: of all models, or of those under a name.
func (n *Node) Starts(ctx context.Context, name string) ([]api.Start, error) {
	list, err := call[api.Starts](ctx, &n.conn, "/v1/starts?model="+url.QueryEscape(name), nil)
	return list.Starts, err
}

// Verify hashes a model's cached bytes again, or every model's if name is empty,
// and repairs what differs.
func (n *Node) Verify(ctx context.Context, name string) (api.Verified, error) {
	return call[api.Verified](ctx, &n.conn, "/v1/verify", api.ModelRequest{Model: name})
}

// Files lists the files of a model's checkpoint.
func (n *Node) Files(ctx context.Context, name string) (api.Files, error) {
	return call[api.Files](ctx, &n.conn, "/v1/files?model="+url.QueryEscape(name), nil)
}

// Fetches gives the latest ranges that the daemon asked of its sources.
func (n *Node) Fetches(ctx context.Context) ([]api.Fetch, error) {
	list, err := call[api.Fetches](ctx, &n.conn, "/v1/fetches", nil)
	return list.Fetches, err
}

// DropPages removes a model's cache files from the page cache. They stay on disk.
func (n *Node) DropPages(ctx context.Context, name string) (api.Model, error) {
	return call[api.Model](ctx, &n.conn, "/v1/drop-pages", api.ModelRequest{Model: name})
}
