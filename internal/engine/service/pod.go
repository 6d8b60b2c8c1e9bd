package service

import (
	"cmp"
	"context"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

// A Pod is the calls of one volume's socket. They reach only that volume's revision, and what
// they publish or put on a GPU belongs to its namespace. The socket is the credential, so
// each call ignores its caller.
type Pod struct {
	s      *Service
	volume string
}

// Pod gives the calls of a volume.
func (s *Service) Pod(volume string) Pod { return Pod{s, volume} }

// Attach is Service.Attach.
func (p Pod) Attach(ctx context.Context, _ tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := p.request(ctx, req)
	if err != nil {
		return nil, err
	}
	return p.s.attach(ctx, request)
}

// Load is Service.Load.
func (p Pod) Load(ctx context.Context, _ tenant.Caller, req api.ResidentRequest) (api.Resident, error) {
	request, err := p.request(ctx, req)
	if err != nil {
		return api.Resident{}, err
	}
	return p.s.loadAndLeave(ctx, request)
}

// Publish is Service.Publish.
func (p Pod) Publish(ctx context.Context, _ tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := p.request(ctx, req)
	if err != nil {
		return nil, err
	}
	return p.s.publish(request, req.Tensors)
}

// Declare is Service.Declare.
func (p Pod) Declare(ctx context.Context, _ tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := p.request(ctx, req)
	if err != nil {
		return nil, err
	}
	return p.s.declare(request, plausibleBytes(request, req.Bytes))
}

// Unload frees the namespace's own arenas.
func (p Pod) Unload(_ context.Context, _ tenant.Caller, req api.ResidentRequest) (api.Residents, error) {
	volume, name, err := p.resolve(req.Model)
	if err != nil {
		return api.Residents{}, err
	}
	freed, err := p.s.unload(name, req, func(r gpuload.Resident) bool {
		return r.Namespace == volume.Namespace && r.Model == volume.Model && r.Revision == volume.Revision
	})
	return api.Residents{GPUs: []api.GPU{}, Residents: residentRows(wholeNodeReader, freed)}, err
}

// resolve gives a name's exact path. Its refusal is the same whether or not the name exists.
func (p Pod) resolve(given string) (volume store.Volume, name string, err error) {
	if err := CheckName("model name", given); err != nil {
		return volume, "", err
	}
	volume, isBound := p.s.store.Volume(p.volume)
	if !isBound {
		return volume, "", errorf(Forbidden, "this socket's volume has been removed; restart the pod")
	}
	name, isInside := volume.Exact(cmp.Or(strings.TrimRight(given, "/"), "."))
	if !isInside {
		return volume, "", errOutside(volume, given)
	}
	return volume, name, nil
}

func errOutside(volume store.Volume, given string) error {
	return errorf(Forbidden, `this socket reaches only %s@%s, not %q; give the pod a volume of that model with attach: "true"`,
		volume.Model, volume.Revision, given)
}

func (p Pod) request(ctx context.Context, req api.ResidentRequest) (gpuload.Request, error) {
	given := req.Model
	volume, name, err := p.resolve(given)
	if err != nil {
		return gpuload.Request{}, err
	}
	req.Model = name
	request, err := p.s.request(ctx, p.s.callerOf(volume.Namespace), req) // The tenants may have changed since the volume was made.
	if err != nil {
		return gpuload.Request{}, err
	}
	if c := request.Checkpoint; c.Model != volume.Model || c.Revision != volume.Revision {
		return gpuload.Request{}, errOutside(volume, given)
	}
	request.Namespace = volume.Namespace
	request.Priority = nil // It could be that of an arena which others share.
	return request, nil
}
