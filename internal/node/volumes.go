package node

import (
	"context"
	"net"
	"path/filepath"

	"stoke.dev/stoke/internal/cluster/kube"
	"stoke.dev/stoke/internal/server/nodeapi"
	"stoke.dev/stoke/internal/util/httpjson"
)

// maxSparePodConns is maxSpareConns for the socket of a volume.
const maxSparePodConns = 64

func (d *daemon) startDriver(routes *nodeapi.Server) error {
	if d.CSISocket == "" {
		return nil
	}
	d.driver = &kube.Driver{
		Node: d.Name, Version: d.Version, Volumes: volumes{d, routes}, Log: d.Log,
		InRegistry: filepath.Base(filepath.Dir(d.CSISocket)) == "plugins_registry",
	}
	stop, err := d.driver.Serve(func() (net.Listener, error) {
		if err := claimSocket(d.CSISocket, "--csi-socket"); err != nil {
			return nil, err
		}
		return listenSocket(d.CSISocket, "--csi-socket", 0o600)
	})
	if err != nil {
		return err
	}
	d.onStop(func() error { stop(); return nil })
	return nil
}

// volumes is a kube.Volumes. The CSI driver picks its codes by the statuses of the control API.
type volumes struct {
	d      *daemon
	routes *nodeapi.Server
}

func (v volumes) Hold(ctx context.Context, volume, namespace, model string, attach bool) (string, error) {
	path, err := v.d.service.HoldVolume(ctx, volume, namespace, model, attach)
	return path, nodeapi.Translate(err)
}

func (v volumes) Release(volume string) error { return v.d.service.ReleaseVolume(volume) }

func (v volumes) Held() map[string]bool { return v.d.service.Volumes() }

func (v volumes) Serve(volume string, listener net.Listener) (stop func() error) {
	return httpjson.Serve(listener, v.routes.Volume(volume), maxSparePodConns, v.d.Log)
}
