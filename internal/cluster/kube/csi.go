package kube

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/backoff"
)

// Volumes is the daemon, as the CSI driver needs it. Hold and Release are safe to repeat.
type Volumes interface {
	// Hold binds a volume to the model's revision now, keeps that from eviction,
	// starts to fetch it, and gives its path under the mount. model is untrusted.
	Hold(ctx context.Context, volume, namespace, model string, attach bool) (path string, err error)
	Release(volume string) error
	// Held gives the volumes that have a hold, also from before a restart, and whether each has attach.
	Held() map[string]bool
	// Serve answers the pod of a volume that has attach, until stop.
	Serve(volume string, listener net.Listener) (stop func() error)
}

// A Driver gives pods their models as inline ephemeral volumes. It has no controller.
type Driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedNodeServer
	Node, Version string
	Volumes       Volumes
	InRegistry    bool // Its socket is in the kubelet's plugins_registry folder.
	Log           *slog.Logger

	registrar *registrar
	busy      sync.Map // The targets that have a call under way.
	sockets   sync.Map // The function that stops each target's socket.
}

// The limits of the driver. The kubelet makes a connection for each call, and its calls
// are a few hundred bytes. Connections and calls beyond these numbers wait their turn.
const (
	maxKubeletConns = 128
	maxCallsPerConn = 2
	maxCallBytes    = 16 << 10 // A map of tiny attributes decodes to over ten times its size.
	maxCallHeader   = 4 << 10
	maxVolumeID     = 1024
	maxTargetPath   = unix.PathMax - 1
)

// Serve serves in the background until the result is called. It also answers the
// kubelet's plugin registration, so a socket in the kubelet's plugins_registry
// folder needs no registrar beside it.
// listen makes the socket, and may be called again after the last has been closed.
func (d *Driver) Serve(listen func() (net.Listener, error)) (stop func(), err error) {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(maxCallBytes),
		grpc.MaxHeaderListSize(maxCallHeader),
		grpc.MaxConcurrentStreams(maxCallsPerConn),
		grpc.StaticStreamWindowSize(64<<10), // A growing window would buffer messages that are past the limit.
		grpc.ConnectionTimeout(10*time.Second),
	)
	d.registrar = newRegistrar(d.InRegistry, d.Log)
	csi.RegisterIdentityServer(server, d)
	csi.RegisterNodeServer(server, d)
	registration.RegisterRegistrationServer(server, d.registrar)
	d.reconcile()
	open := func() (io.Closer, error) {
		listener, err := listen()
		if err == nil {
			go func() { _ = server.Serve(netutil.LimitListener(listener, maxKubeletConns)) }() // It ends with Stop or Close.
		}
		return listener, err
	}
	socket, err := open()
	if err != nil {
		d.stopSockets()
		return nil, err
	}

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { d.registrar.insist(ctx, socket, open) })
	running.Go(func() {
		for backoff.Sleep(ctx, reconcileEvery) {
			d.reconcile()
		}
	})
	return func() {
		cancel()
		running.Wait()
		server.Stop()
		d.stopSockets()
	}, nil
}

// Registered fails while the kubelet should know the driver, and does not.
func (d *Driver) Registered() error { return d.registrar.problem() }

// GetPluginInfo implements csi.IdentityServer.
func (d *Driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: DriverName, VendorVersion: d.Version}, nil
}

// GetPluginCapabilities implements csi.IdentityServer.
func (d *Driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

// Probe implements csi.IdentityServer.
func (d *Driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}

// NodeGetInfo implements csi.NodeServer.
func (d *Driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: d.Node}, nil
}

// NodeGetCapabilities implements csi.NodeServer.
func (d *Driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

// holderAt joins a volume's id to its target.
const holderAt = " at "

// begin checks a call's volume and target, and keeps other calls off the target.
// holder names that pair to Volumes.
func (d *Driver) begin(volume, target string) (holder string, end func(), err error) {
	if volume == "" || !filepath.IsAbs(target) {
		return "", nil, status.Error(codes.InvalidArgument, "a volume id and an absolute target path are needed")
	}
	if len(volume) > maxVolumeID || len(target) > maxTargetPath {
		return "", nil, status.Errorf(codes.InvalidArgument,
			"the limit is %d bytes for a volume id and %d for a target path; shorten them", maxVolumeID, maxTargetPath)
	}
	target = filepath.Clean(target)
	if _, taken := d.busy.LoadOrStore(target, true); taken {
		return "", nil, status.Error(codes.Aborted, "another call for this target is under way")
	}
	return volume + holderAt + target, func() { d.busy.Delete(target) }, nil
}

var codeOf = map[int]codes.Code{
	http.StatusBadRequest: codes.InvalidArgument, http.StatusNotFound: codes.NotFound,
	http.StatusConflict: codes.AlreadyExists, http.StatusBadGateway: codes.Unavailable,
	http.StatusForbidden: codes.PermissionDenied, http.StatusServiceUnavailable: codes.Unavailable,
}

// namespaceKey is set by the kubelet, over whatever the pod's author wrote, since the
// CSIDriver object has podInfoOnMount.
const namespaceKey = "csi.storage.k8s.io/pod.namespace"

// NodePublishVolume implements csi.NodeServer. It returns before the weights are
// there: the kubelet pulls the pod's image only afterwards, and the two overlap.
func (d *Driver) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	holder, end, err := d.begin(req.GetVolumeId(), req.GetTargetPath())
	if err != nil {
		return nil, err
	}
	defer end()
	model := req.GetVolumeContext()["model"]
	if req.GetVolumeCapability().GetMount() == nil {
		return nil, status.Error(codes.InvalidArgument, "the volume needs the mount capability; a model is not a block device")
	}
	if model == "" {
		return nil, status.Error(codes.InvalidArgument, "the volume names no model; add volumeAttributes: {model: llama/3.1-8b}")
	}
	if len(model) > maxModelName {
		return nil, status.Errorf(codes.InvalidArgument, "the model's name is over the limit of %d bytes; shorten it", maxModelName)
	}
	namespace := req.GetVolumeContext()[namespaceKey]
	with, err := extrasOf(req.GetVolumeContext())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if with.hasSocket() && namespace == "" {
		return nil, status.Error(codes.InvalidArgument, "attach and startCache need the pod's namespace; set podInfoOnMount in the CSIDriver")
	}
	source, err := d.Volumes.Hold(ctx, holder, namespace, model, with.hasSocket())
	if refusal, ok := errors.AsType[*api.Error](err); ok && codeOf[refusal.Status] != codes.OK {
		return nil, status.Error(codeOf[refusal.Status], refusal.Message)
	}
	target := filepath.Clean(req.GetTargetPath())
	if err == nil {
		err = d.show(holder, source, target, with)
	}
	if err != nil { // The kubelet may never call again.
		return nil, status.Error(codes.Internal, errors.Join(err, d.remove(holder, target)).Error())
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

// NodeUnpublishVolume implements csi.NodeServer.
func (d *Driver) NodeUnpublishVolume(_ context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	holder, end, err := d.begin(req.GetVolumeId(), req.GetTargetPath())
	if err != nil {
		return nil, err
	}
	defer end()
	if err := d.remove(holder, filepath.Clean(req.GetTargetPath())); err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}
