package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"stoke.dev/stoke/internal/util/backoff"
)

// registerWithin is how long a kubelet gets to find a new socket.
const registerWithin = 20 * time.Second

var registerRetry = backoff.Policy{First: time.Second, Most: 30 * time.Second}

var errNotRegistered = errors.New("the kubelet has not registered the CSI driver, so no volume can be made; " +
	"check that it runs, and that --csi-socket is in its own folder")

// A registrar answers the kubelet's plugin registration.
type registrar struct {
	registration.UnimplementedRegistrationServer
	log     *slog.Logger
	verdict chan struct{} // Has a value when the kubelet has given one.

	mu      sync.Mutex // Guards failure.
	failure error
}

func newRegistrar(isExpected bool, log *slog.Logger) *registrar {
	r := &registrar{log: log, verdict: make(chan struct{}, 1)}
	if isExpected {
		r.failure = errNotRegistered
	}
	return r
}

// GetInfo names no endpoint, so the kubelet keeps to the socket that it found.
func (*registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: DriverName, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r *registrar) NotifyRegistrationStatus(
	_ context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = nil
	if status.GetPluginRegistered() {
		r.log.Info("the kubelet has registered the CSI driver")
	} else {
		r.failure = fmt.Errorf("the kubelet could not register the CSI driver (%s), so no volume can be made; see its log", status.GetError())
	}
	select {
	case r.verdict <- struct{}{}:
	default:
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (r *registrar) problem() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

// insist makes the socket anew for as long as the driver is not registered, until ctx ends.
// Some kubelets try each socket only once.
func (r *registrar) insist(ctx context.Context, socket io.Closer, open func() (io.Closer, error)) {
	for failures := 0; ctx.Err() == nil; {
		select {
		case <-r.verdict:
		case <-time.After(registerWithin):
		case <-ctx.Done():
			return
		}
		problem := r.problem()
		if problem == nil {
			failures = 0
			continue
		}
		failures++
		r.log.Warn("offering the CSI driver to the kubelet again", "cause", problem)
		if !backoff.Sleep(ctx, registerRetry.Pause(failures)) || r.problem() == nil {
			continue
		}
		socket.Close()
		next, err := open()
		if err != nil {
			r.log.Error("cannot make the CSI socket again", "cause", err)
			continue
		}
		socket = next
	}
}
