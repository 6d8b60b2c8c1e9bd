package hints

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/statuspage"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
	"stoke.dev/stoke/placement"
)

// Limits on a request.
const (
	maxName      = 1024
	maxNodeName  = 253
	maxURL       = 512
	maxUUID      = 128
	maxDigest    = 64
	maxReplicas  = 1000
	maxGPUs      = 256
	maxDevices   = 1 << 14 // Replicas times the GPUs of each.
	maxCount     = 100_000
	maxSize      = 1 << 50
	maxOverview  = 100
	maxStartRows = 1024 // Of start caches, and of measured starts, in one report.
	maxSeconds   = 1e6
	defaultLimit = 20
)

// Register adds the service's routes. Those that show or change state go through guard,
// before they take anything from a budget.
func (s *Service) Register(mux *http.ServeMux, guard func(http.Handler) http.Handler) {
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", httpjson.OK)
	mux.Handle(metrics.Route, s.budgets.scrapes.Each(metrics.Hints(s.liveNodes)))
	statuspage.Register(mux, statuspage.Hints)

	guarded := func(next http.Handler) http.Handler { return guard(trusted(next)) }
	query := func(next http.Handler) http.Handler { return guarded(s.budgets.queries.Each(next)) }
	mux.Handle("GET /v1/fleet", query(httpjson.Get(s.overview)))
	mux.Handle("GET /v1/locality", query(httpjson.Get(s.locality)))
	mux.Handle("POST /v1/place", query(httpjson.Post(s.place)))
	mux.Handle("POST /v1/prewarm", query(httpjson.Post(s.prewarm)))
	mux.Handle("POST /v1/use", query(httpjson.Post(s.use)))
	mux.Handle("GET /v1/tasks", query(httpjson.Get(s.tasks)))
	mux.Handle("GET /v1/choices", guarded(s.budgets.peers.Each(httpjson.Get(s.choices))))
	mux.Handle("POST /v1/peers", guarded(s.budgets.peers.Each(httpjson.Post(s.peers))))
	mux.Handle("POST /v1/start-cache/find", guarded(s.budgets.peers.Each(httpjson.Post(s.findStartCache))))
	mux.Handle("POST /v1/report", guarded(http.HandlerFunc(s.takeReport)))
}

// atLimit makes a 429 of a limit that the fleet's state has reached.
func atLimit(err error) error { return httpjson.Errorf(http.StatusTooManyRequests, "%v", err) }

// must is nil if ok, and otherwise a refusal.
func must(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return httpjson.Errorf(http.StatusBadRequest, format, args...)
}

func checkModel(name string) error {
	empty := strings.Trim(name, "/. ") == ""
	if empty || len(name) > maxName || slices.Contains(strings.Split(name, "/"), "..") {
		return must(false, "model must be a path under the mount, like llama/3.1-8b, of at most %d bytes", maxName)
	}
	return nil
}

func checkNode(name string) error {
	return cmp.Or(must(name != "", "node must be a name of at most %d bytes", maxNodeName), limit.Name("node", name, maxNodeName))
}

func checkRevision(revision string) error {
	return must(len(revision) == 40 && strings.Trim(revision, "0123456789abcdef") == "", "a revision must be 40 hex digits")
}

func isSize(n int64) bool { return n >= 0 && n <= maxSize }

func (s *Service) liveNodes() (count int) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	now := time.Now()
	for node := range s.mailboxes {
		if s.fleet.Live(node, now) {
			count++
		}
	}
	return count
}

func (s *Service) locality(r *http.Request) (api.Locality, error) {
	query := r.URL.Query()
	most, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultLimit)))
	err = cmp.Or(
		checkModel(query.Get("model")),
		must(err == nil && most >= 0, "limit must be a whole number, or 0 for all"),
	)
	if err != nil {
		return api.Locality{}, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Locality(query.Get("model"), most, time.Now()), nil
}

func (s *Service) overview(r *http.Request) (api.Fleet, error) {
	query := r.URL.Query()
	model, node := query.Get("model"), query.Get("node")
	if max(len(model), len(node)) > maxName {
		return api.Fleet{}, must(false, "model and node must each have at most %d bytes", maxName)
	}
	offset, err := strconv.Atoi(cmp.Or(query.Get("offset"), "0"))
	if err != nil || offset < 0 || offset > maxCount {
		return api.Fleet{}, must(false, "offset must be a number of models, up to %d", maxCount)
	}
	page := placement.PageRequest{Model: model, Node: node, Limit: maxOverview, Offset: offset, Revisions: query.Get("revisions") == "true"}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Page(page, time.Now()), nil
}

func (s *Service) place(_ *http.Request, req api.PlaceRequest) (api.Placements, error) {
	strategies := []string{"", api.StrategyFastest, api.StrategyPack, api.StrategySpread}
	err := cmp.Or(
		checkModel(req.Model),
		must(req.Replicas >= 1 && req.Replicas <= maxReplicas, "replicas must be from 1 to %d", maxReplicas),
		must(isSize(req.GPUMemoryBytes), "gpu_memory_bytes must be a number of bytes, or 0 for no GPU"),
		must(req.GPUs >= 0 && req.GPUs <= maxGPUs, "gpus must be from 0 to %d", maxGPUs),
		must(req.Replicas*req.GPUs <= maxDevices, "replicas times gpus is over the limit of %d; ask for fewer at once", maxDevices),
		must(slices.Contains(strategies, req.Strategy), "strategy must be fastest, pack or spread"),
	)
	if err != nil {
		return api.Placements{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if err := s.fleet.AdmitPlace(req, now); err != nil {
		return api.Placements{}, atLimit(err)
	}
	return s.fleet.Place(req, now), nil
}

func (s *Service) prewarm(_ *http.Request, req api.PrewarmRequest) (api.Locality, error) {
	err := cmp.Or(
		checkModel(req.Model),
		must(req.Count >= 0 && req.Count <= maxCount, "count must be a number of nodes, up to %d", maxCount),
		must(max(len(req.Task), len(req.StartCache)) <= maxDigest, "task and start_cache have a limit of %d bytes", maxDigest),
		must(slices.Contains([]api.Tier{"", api.TierDisk, api.TierMemory, api.TierGPU}, req.To), "to must be disk, memory or gpu"),
		must(req.Task != "" || req.PullOptions == api.PullOptions{}, "those options need a task; give any text that is new"),
	)
	if err != nil {
		return api.Locality{}, err
	}
	return s.Prewarm(req)
}

func (s *Service) peers(_ *http.Request, req api.PeersRequest) (api.Peers, error) {
	if err := cmp.Or(checkNode(req.Node), checkModel(req.Model), checkRevision(req.Revision)); err != nil {
		return api.Peers{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.fleet.AdmitPeers(req); err != nil {
		return api.Peers{}, atLimit(err)
	}
	return api.Peers{Peers: s.fleet.Peers(req, time.Now())}, nil
}

func (s *Service) findStartCache(_ *http.Request, req api.StartCacheRequest) (api.FoundStartCache, error) {
	if err := cmp.Or(checkNode(req.Node), checkModel(req.Model), limit.Name("id", req.ID, maxDigest)); err != nil {
		return api.FoundStartCache{}, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.FindStartCache(req, time.Now()), nil
}
