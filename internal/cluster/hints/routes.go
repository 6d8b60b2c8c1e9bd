package hints

import (
	"cmp"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/statuspage"
	"stoke.dev/stoke/internal/util/httpjson"
)

// Limits on a request.
const (
	maxReportBytes = 8 << 20
	maxName        = 1024
	maxReplicas    = 1000
	maxGPUs        = 256
	maxSize        = 1 << 50
	maxOverview    = 100
	defaultLimit   = 20
)

// Register adds the service's routes. Those that show or change state go through guard.
func (s *Service) Register(mux *http.ServeMux, guard func(http.Handler) http.Handler) {
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", httpjson.OK)
	mux.Handle(metrics.Route, metrics.Hints(s.liveNodes))
	statuspage.Register(mux, statuspage.Hints)
	mux.Handle("GET /v1/fleet", guard(httpjson.Get(s.overview)))
	mux.Handle("GET /v1/locality", guard(httpjson.Get(s.locality)))
	mux.Handle("POST /v1/place", guard(httpjson.Post(s.place)))
	mux.Handle("POST /v1/prewarm", guard(httpjson.Post(s.prewarm)))
	mux.Handle("POST /v1/peers", guard(httpjson.Post(s.peers)))
	mux.Handle("POST /v1/report", guard(http.HandlerFunc(s.takeReport)))
}

// must is nil if ok, and otherwise a refusal.
func must(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return httpjson.Errorf(http.StatusBadRequest, format, args...)
}

func checkModel(name string) error {
	return must(strings.Trim(name, "/. ") != "" && len(name) <= maxName && !slices.Contains(strings.Split(name, "/"), ".."),
		"model must be a path under the mount, like llama/3.1-8b, of at most %d bytes", maxName)
}

func checkNode(name string) error {
	return must(name != "" && len(name) <= 253, "node must be a name of at most 253 bytes")
}

func checkRevision(revision string) error {
	return must(len(revision) == 40 && strings.Trim(revision, "0123456789abcdef") == "", "a revision must be 40 hex digits")
}

func isSize(n int64) bool { return n >= 0 && n <= maxSize }

func (s *Service) liveNodes() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.fleet.Locality("", 0, time.Now()).Nodes)
}

func (s *Service) locality(r *http.Request) (api.Locality, error) {
	query := r.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultLimit)))
	if err := cmp.Or(checkModel(query.Get("model")), must(err == nil && limit >= 0, "limit must be a whole number, or 0 for all")); err != nil {
		return api.Locality{}, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Locality(query.Get("model"), limit, time.Now()), nil
}

func (s *Service) overview(r *http.Request) (api.Fleet, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Overview(r.URL.Query().Get("model"), r.URL.Query().Get("node"), maxOverview, time.Now()), nil
}

func (s *Service) place(_ *http.Request, req api.PlaceRequest) (api.Placements, error) {
	if err := cmp.Or(
		checkModel(req.Model),
		must(req.Replicas >= 1 && req.Replicas <= maxReplicas, "replicas must be from 1 to %d", maxReplicas),
		must(isSize(req.GPUMemoryBytes), "gpu_memory_bytes must be a number of bytes, or 0 for no GPU"),
		must(req.GPUs >= 0 && req.GPUs <= maxGPUs, "gpus must be from 0 to %d", maxGPUs),
		must(slices.Contains([]string{"", api.StrategyFastest, api.StrategyPack, api.StrategySpread}, req.Strategy), "strategy must be fastest, pack or spread"),
	); err != nil {
		return api.Placements{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fleet.Place(req, time.Now()), nil
}

func (s *Service) prewarm(_ *http.Request, req api.PrewarmRequest) (api.Locality, error) {
	if err := cmp.Or(checkModel(req.Model), must(req.Count >= 0 && req.Count <= 100_000, "count must be a number of nodes")); err != nil {
		return api.Locality{}, err
	}
	return s.Prewarm(req), nil
}

func (s *Service) peers(_ *http.Request, req api.PeersRequest) (api.Peers, error) {
	if err := cmp.Or(checkNode(req.Node), checkModel(req.Model), checkRevision(req.Revision)); err != nil {
		return api.Peers{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return api.Peers{Peers: s.fleet.Peers(req, time.Now())}, nil
}

// takeReport passes over fields that it does not know, since nodes may be newer.
func (s *Service) takeReport(w http.ResponseWriter, r *http.Request) {
	var report api.Report
	err := httpjson.Decode(w, r, &report, maxReportBytes, false)
	if err == nil {
		err = checkReport(&report, r.RemoteAddr)
	}
	if err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	httpjson.Reply(w, s.report(r.Context(), &report), nil)
}

func checkHolding(h api.Holding) error {
	if err := cmp.Or(checkModel(h.Model), checkRevision(h.Revision)); err != nil {
		return err
	}
	known := slices.Contains([]api.Tier{api.TierGPU, api.TierMemory, api.TierDisk, api.TierPartial, api.TierNone}, h.Tier)
	if !known || !isSize(h.TotalBytes) || h.CachedBytes < 0 || h.CachedBytes > h.TotalBytes {
		return must(false, "the model %q needs a tier, and cached_bytes from 0 to total_bytes", h.Model)
	}
	return nil
}

// checkReport also completes the peer URL with the sender's address.
func checkReport(r *api.Report, from string) error {
	speeds := []float64{r.Speeds.Network, r.Speeds.Disk, r.Speeds.Device}
	if err := cmp.Or(
		checkNode(r.Node),
		must(len(r.Digest) <= 64 && len(r.Mount)+len(r.PeerURL) <= 2*maxName && len(r.GPUs) <= maxGPUs, "digest, mount, peer_url or gpus is too long"),
		must(isSize(r.FreeBytes) && isSize(r.RoomBytes) && isSize(r.QueuedBytes), "sizes must be numbers of bytes"),
		must(!slices.ContainsFunc(speeds, func(s float64) bool { return s != 0 && s < 1 }), "speeds must be bytes a second, or 0 if not measured"),
	); err != nil {
		return err
	}
	for _, h := range r.Models {
		if err := checkHolding(h); err != nil {
			return err
		}
	}
	for _, c := range r.Checkpoints {
		if err := checkHolding(c.Holding); err != nil {
			return err
		}
	}
	for _, g := range r.GPUs {
		if g.UUID == "" || !slices.Contains([]string{api.GPUWhole, api.GPUSlice, api.GPUShared}, g.Kind) {
			return must(false, "each GPU needs a uuid, and a kind of whole, mig or shared")
		}
	}
	if r.PeerURL == "" {
		return nil
	}
	u, err := url.Parse(r.PeerURL)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return must(false, "peer_url must be an http or https URL")
	}
	if host, _, _ := net.SplitHostPort(from); u.Hostname() == "" {
		u.Host = net.JoinHostPort(host, u.Port())
		r.PeerURL = u.String()
	}
	return nil
}
