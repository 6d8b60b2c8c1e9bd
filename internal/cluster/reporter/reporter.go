// Package reporter keeps every copy of the hint service told of what a node holds,
// and takes their orders. Nothing in the daemon waits for it.
package reporter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/secure"
)

const (
	lookEvery    = time.Second // For changes that nothing announces: progress, and GPUs.
	gather       = 20 * time.Millisecond
	resolveEvery = 4 * time.Second
	findLimit    = 250 * time.Millisecond // The most that a hung service adds to a cold start.
	choicesLimit = time.Second            // And to the start of a daemon.
	maxAddresses = 16                     // Of one URL. Each is sent every report.
)

// A Reporter is safe for concurrent use.
type Reporter struct {
	urls  []string
	creds *secure.Credentials
	log   *slog.Logger

	mu      sync.Mutex // Guards the fields below, and every link's state.
	report  api.Report
	changed chan struct{} // Closed and replaced when report is.
	links   map[string]*link
}

// New returns a reporter to the services at urls. A host name with several
// addresses stands for a copy at each, as a headless Kubernetes service's does.
func New(urls []string, creds *secure.Credentials, log *slog.Logger) *Reporter {
	return &Reporter{urls: urls, creds: creds, log: log, changed: make(chan struct{}), links: map[string]*link{}}
}

// A Node is what is reported on.
type Node interface {
	// Holdings gives a report's lists and its QueuedBytes, and Report the rest.
	Report() api.Report
	Holdings() api.Report
	Generation() uint64 // It changes whenever Holdings may have.
	Changed() <-chan struct{}
	Obey(api.Order)                          // It does not wait.
	Adopt([]api.Choice)                      // It waits only for its own disk.
	GiveWay(keep []string, namespace string) // It does not wait.
}

// Run reports until ctx ends, and then says that the node is leaving.
func (r *Reporter) Run(ctx context.Context, node Node) {
	var running sync.WaitGroup
	defer running.Wait()
	held := holdingsOf(node)
	r.update(node.Report(), held)
	for _, base := range r.urls {
		running.Go(func() { r.follow(ctx, base, node) })
	}
	tick := time.Tick(lookEvery)
	for {
		select {
		case <-node.Changed():
			time.Sleep(gather)
		case <-tick:
		case <-ctx.Done():
			return
		}
		if node.Generation() != held.generation {
			held = holdingsOf(node)
		}
		r.update(node.Report(), held)
	}
}

// holdings is the part of a report that grows with the cache, at one generation of the node.
type holdings struct {
	api.Report
	generation uint64
}

func holdingsOf(node Node) holdings {
	held := holdings{generation: node.Generation()} // First, so that a change meanwhile is seen at the next look.
	held.Report = node.Holdings()
	hash := xxhash.New()
	_ = httpjson.List(slices.Values(held.Models)).Encode(hash) // Strings, numbers and times always encode.
	_ = httpjson.List(slices.Values(held.Checkpoints)).Encode(hash)
	_ = httpjson.List(slices.Values(held.StartCaches)).Encode(hash)
	_ = httpjson.List(slices.Values(held.EngineStarts)).Encode(hash)
	_ = httpjson.List(slices.Values(held.Tasks)).Encode(hash)
	fmt.Fprint(hash, held.ChoicesDigest, held.Draining)
	held.Digest = strconv.FormatUint(hash.Sum64(), 16)
	return held
}

func (r *Reporter) update(report api.Report, held holdings) {
	report.Models = held.Models
	report.Checkpoints = held.Checkpoints
	report.StartCaches = held.StartCaches
	report.EngineStarts = held.EngineStarts
	report.Choices = held.Choices
	report.ChoicesDigest = held.ChoicesDigest
	report.Tasks = held.Tasks
	report.Draining = held.Draining
	report.QueuedBytes = held.QueuedBytes
	report.Digest = held.Digest
	r.mu.Lock()
	defer r.mu.Unlock()
	// Figures that drift can wait for the next heartbeat.
	urgent := report.Digest != r.report.Digest || !slices.EqualFunc(report.GPUs, r.report.GPUs, func(a, b api.GPU) bool {
		return reflect.DeepEqual(a.Processes, b.Processes)
	})
	r.report = report
	if urgent {
		close(r.changed)
		r.changed = make(chan struct{})
	}
}

// follow keeps one link to each address of a service.
func (r *Reporter) follow(ctx context.Context, base string, node Node) {
	var running sync.WaitGroup
	defer running.Wait()
	u, _ := url.Parse(base) // The flag has checked it.
	stops := map[string]context.CancelCauseFunc{}
	for tick := time.Tick(resolveEvery); ; {
		addresses := resolve(ctx, u.Hostname())
		if len(addresses) == 0 && len(stops) == 0 {
			addresses = []string{u.Hostname()} // Its link fails, and so reports the cause.
		}
		for _, address := range addresses {
			if stops[address] == nil {
				linkCtx, stop := context.WithCancelCause(ctx)
				stops[address] = stop
				running.Go(func() { r.runLink(linkCtx, base, address, node) })
			}
		}
		for address, stop := range stops {
			if len(addresses) > 0 && !slices.Contains(addresses, address) {
				stop(errMoved)
				delete(stops, address)
			}
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}

// resolve gives a host's addresses of one family, since two families are one server.
func resolve(ctx context.Context, host string) []string {
	ctx, cancel := context.WithTimeout(ctx, resolveEvery)
	defer cancel()
	all, _ := net.DefaultResolver.LookupHost(ctx, host)
	addresses := slices.DeleteFunc(slices.Clone(all), func(a string) bool { return net.ParseIP(a).To4() == nil })
	if len(addresses) == 0 {
		addresses = all
	}
	slices.Sort(addresses) // So that every node keeps the same ones.
	return addresses[:min(len(addresses), maxAddresses)]
}

func (r *Reporter) newClient(base, address string) (*client.Hints, *http.Transport) {
	transport := r.creds.Transport()
	dial := transport.DialContext
	transport.DialContext = func(ctx context.Context, network, hostPort string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(hostPort)
		return dial(ctx, network, net.JoinHostPort(address, port))
	}
	return client.NewHints(base, client.HintsOptions{Token: r.creds.Token, HTTPClient: &http.Client{Transport: transport}}), transport
}

// sortedLocked gives the links in the same order on every node.
func (r *Reporter) sortedLocked() (links []*link) {
	for _, name := range slices.Sorted(maps.Keys(r.links)) {
		links = append(links, r.links[name])
	}
	return links
}

// Status says whether reports reach each copy.
func (r *Reporter) Status() (list []api.HintsStatus) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.sortedLocked() {
		status := api.HintsStatus{URL: l.name}
		if l.err != nil {
			status.Error = l.err.Error()
		}
		list = append(list, status)
	}
	return list
}

// firstLink gives the first copy that is answering, or nil. All nodes choose the same one,
// so those that start together meet there.
func (r *Reporter) firstLink() *link {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.sortedLocked() {
		if l.err == nil && !time.Now().Before(l.slowUntil) {
			return l
		}
	}
	return nil
}

// Hints gives the client of the first copy that is answering, or nil.
func (r *Reporter) Hints() *client.Hints {
	if l := r.firstLink(); l != nil {
		return l.hints
	}
	return nil
}

// FetchChoices asks every copy for the fleet's. It needs no Run, so that a new node can know them before it serves.
func (r *Reporter) FetchChoices(ctx context.Context) (all []api.Choice) {
	ctx, cancel := context.WithTimeout(ctx, choicesLimit)
	defer cancel()
	transport := r.creds.Transport()
	defer transport.CloseIdleConnections()
	answers := make(chan []api.Choice)
	for _, base := range r.urls {
		go func() {
			hints := client.NewHints(base, client.HintsOptions{Token: r.creds.Token, HTTPClient: &http.Client{Transport: transport}})
			choices, _ := hints.Choices(ctx) // The first report that gets through brings them too.
			answers <- choices
		}()
	}
	for range r.urls {
		all = append(all, <-answers...)
	}
	return all
}

// AwaitLink returns once a copy is answering, or soon anyway.
func (r *Reporter) AwaitLink(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, findLimit)
	defer cancel()
	for r.isConnecting() && backoff.Sleep(ctx, 5*time.Millisecond) {
		continue
	}
}

// isConnecting reports whether no first report has been answered yet, and one may still be.
func (r *Reporter) isConnecting() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	isWaiting := len(r.links) == 0
	for _, l := range r.links {
		if l.err == nil {
			return false
		}
		isWaiting = isWaiting || errors.Is(l.err, errNotYet)
	}
	return isWaiting
}

// FindPeers gives the nodes that have a revision, or are fetching it.
func (r *Reporter) FindPeers(ctx context.Context, req api.PeersRequest) []api.Peer {
	l := r.firstLink()
	if l == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, findLimit)
	defer cancel()
	peers, err := l.hints.Peers(ctx, req)
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		l.slowUntil = time.Now().Add(time.Second)
	}
	return peers
}

// FindStartCache gives the nodes that have a start cache.
func (r *Reporter) FindStartCache(ctx context.Context, req api.StartCacheRequest) api.FoundStartCache {
	l := r.firstLink()
	if l == nil {
		return api.FoundStartCache{}
	}
	ctx, cancel := context.WithTimeout(ctx, findLimit)
	defer cancel()
	found, _ := l.hints.FindStartCache(ctx, req) // A failure is a miss. An older service has no such route.
	return found
}
