package client

import (
	"context"
	"errors"
	"net"
	"os"

	"stoke.dev/stoke/api"
)

// Residents lists the GPUs, and what is resident on them and in RAM.
func (n *Node) Residents(ctx context.Context) (api.Residents, error) {
	return call[api.Residents](ctx, &n.conn, "/v1/gpu", nil)
}

// Load makes a model resident, and returns when it is.
func (n *Node) Load(ctx context.Context, req api.ResidentRequest) (api.Resident, error) {
	return call[api.Resident](ctx, &n.conn, "/v1/gpu/load", req)
}

// Unload frees a model's arenas, and says which.
func (n *Node) Unload(ctx context.Context, req api.ResidentRequest) (api.Residents, error) {
	return call[api.Residents](ctx, &n.conn, "/v1/gpu/unload", req)
}

// Declare counts a model as resident for as long as the process req.PID lives.
func (n *Node) Declare(ctx context.Context, req api.ResidentRequest) (api.Resident, error) {
	return call[api.Resident](ctx, &n.conn, "/v1/gpu/declare", req)
}

// An Attachment is a lease on an arena. File is a memfd, or a CUDA handle to import.
type Attachment struct {
	api.Arena
	File *os.File
	conn *net.UnixConn
}

// Close ends the lease.
func (a *Attachment) Close() error { return errors.Join(a.conn.Close(), a.File.Close()) }

// Attach leases a model's arena, and has it loaded first if need be.
func (n *Node) Attach(ctx context.Context, req api.ResidentRequest) (*Attachment, error) {
	a := &Attachment{}
	var err error
	a.conn, a.File, err = n.lease(ctx, "/v1/attach", req, &a.Arena)
	if err != nil {
		return nil, err
	}
	return a, nil
}
