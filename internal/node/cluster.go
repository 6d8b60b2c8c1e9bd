package node

import (
	"cmp"
	"context"
	"net"
	"net/http"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/cluster/kube"
	"stoke.dev/stoke/internal/cluster/peer"
	"stoke.dev/stoke/internal/cluster/reporter"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/server/hubserver"
	"stoke.dev/stoke/internal/server/nodeapi"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/secure"
)

// cluster is the parts of a daemon that face other machines.
type cluster struct {
	creds      *secure.Credentials
	listener   net.Listener // Nil without --listen.
	peerURL    string       // Empty if the node serves no peers.
	reporter   *reporter.Reporter
	router     *peer.Router
	peerServer peer.Server
	driver     *kube.Driver // Nil without --csi-socket.
}

// prepareCluster runs before the store starts, which needs the router.
func (d *daemon) prepareCluster() (err error) {
	d.creds, err = secure.Load(d.Secrets)
	if err != nil {
		return err
	}
	if d.Listen != "" {
		d.listener, err = d.creds.Listen(d.Listen)
		if err != nil {
			return err
		}
		d.onStop(func() error { d.listener.Close(); return nil })
		host, port, _ := net.SplitHostPort(d.listener.Addr().String())
		if net.ParseIP(host).IsUnspecified() {
			host = "" // The hint service fills in the address that it sees.
		}
		if d.Peers {
			d.peerURL = cmp.Or(d.Advertise, d.creds.Scheme()+"://"+net.JoinHostPort(host, port))
		}
	}
	d.reporter = reporter.New(d.Hints, d.creds, d.Log)
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	d.router = &peer.Router{
		Self: d.Name, ServesPeers: d.peerURL != "", Token: d.creds.Token, Find: d.reporter.FindPeers, Log: d.Log,
		Client: &http.Client{Transport: d.creds.Transport(), CheckRedirect: noRedirects},
	}
	return nil
}

func (d *daemon) startCluster(routes *nodeapi.Server) error {
	if err := d.startDriver(routes); err != nil {
		return err
	}
	d.peerServer.Store = d.store
	if d.listener != nil {
		mux := routes.Public()
		if d.Peers {
			mux.Handle("GET "+peer.Route, d.guard.RequireCluster(&d.peerServer))
			mux.Handle("GET "+peer.ManifestRoute, d.guard.RequireCluster(http.HandlerFunc(d.peerServer.ServeManifest)))
		}
		hub := hubserver.New(d.store, &d.guard, d.HubAliases, d.Log)
		d.onStop(httpjson.Serve(d.listener, hub.Before(httpjson.Routes(mux)), maxSpareConns, d.Log))
	}
	if len(d.Hints) > 0 {
		d.runUntilStop(func(ctx context.Context) { d.reporter.Run(ctx, d.service) })
	}
	d.service.HonourChoices()
	return nil
}

// learnChoices comes before the mount, so that a node which joins after a rollback never shows the latest revision.
func (d *daemon) learnChoices(ctx context.Context) {
	if len(d.Hints) == 0 {
		return
	}
	if _, err := d.store.AdoptChoices(d.reporter.FetchChoices(ctx)); err != nil {
		d.Log.Error("the fleet's choices are in force, but will not outlast a restart", "cause", err)
	}
}

// findStartCache is a store.StartCacheFinder.
func (d *daemon) findStartCache(ctx context.Context, model, id string) (api.FoundStartCache, store.PeerReader) {
	found := d.reporter.FindStartCache(ctx, api.StartCacheRequest{Node: d.Name, Model: model, ID: id})
	return found, d.router.Among(found.Peers)
}
