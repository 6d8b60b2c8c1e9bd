package hints

// POST /v1/report: a node says what it holds, and waits for orders.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
	"stoke.dev/stoke/placement"
)

// A receipt is all that a report keeps in memory while it waits for an order.
type receipt struct {
	needModels bool
	box        *mailbox        // Nil unless the node is in the fleet.
	arrived    <-chan struct{} // Nil unless the answer should wait.
	choices    string          // The digest of the node's.
}

var errNoRoomToWait = httpjson.Errorf(http.StatusTooManyRequests,
	"the report was taken, but cannot wait for orders: over TLS, the limit is %d MiB for all that pass %d KiB",
	maxBufferBytes>>20, freeBody>>10)

func (s *Service) takeReport(w http.ResponseWriter, r *http.Request) {
	got, err := s.readReport(w, r)
	if err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	if got.arrived != nil && !mayWait(w, r) {
		// It may not wait, and a plain answer would have the node send it again at once.
		httpjson.Reply(w, nil, errNoRoomToWait)
		return
	}
	got.awaitOrder(r.Context())
	answer := api.ReportAnswer{NeedModels: got.needModels, Orders: s.ordersIn(got.box), Choices: s.choicesFor(got.choices)}
	if len(answer.Orders)+len(answer.Choices) > 0 {
		release, err := s.budgets.answers.Take(r.Context(), int64(2*(orderBytes(answer.Orders...)+choiceBytes(answer.Choices))))
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer release()
	}
	httpjson.Reply(w, answer, nil)
}

func (got receipt) awaitOrder(ctx context.Context) {
	if got.arrived == nil {
		return
	}
	select {
	case <-got.arrived:
	case <-time.After(placement.Heartbeat):
	case <-ctx.Done():
	}
}

// ordersIn needs no copy, since a mailbox never changes the orders that it has.
func (s *Service) ordersIn(box *mailbox) []api.Order {
	if box == nil {
		return nil
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return box.orders
}

// readReport passes over fields that it does not know, since nodes may be newer.
func (s *Service) readReport(w http.ResponseWriter, r *http.Request) (receipt, error) {
	length, err := limit.Length(r, maxReportBytes)
	if err != nil {
		return receipt{}, err
	}
	budgets := s.budgets.large
	if length <= smallReport {
		budgets = s.budgets.small
	}

	releaseText, err := budgets.text.Take(r.Context(), length+bytes.MinRead)
	if err != nil {
		return receipt{}, err
	}
	defer releaseText()
	text := bytes.NewBuffer(make([]byte, 0, length+bytes.MinRead))
	if _, err := text.ReadFrom(http.MaxBytesReader(w, r.Body, maxReportBytes)); err != nil {
		return receipt{}, limit.BadBody(err)
	}
	items, err := limit.CountItems("the report", text.Bytes(), maxReportItems)
	if err != nil {
		return receipt{}, err
	}

	releaseDecoded, err := budgets.decoded.Take(r.Context(), int64(2*text.Len()+items*itemBytes))
	if err != nil {
		return receipt{}, err
	}
	defer releaseDecoded()
	var report api.Report
	if err := json.Unmarshal(text.Bytes(), &report); err != nil {
		return receipt{}, limit.BadBody(err)
	}
	if err := checkReport(&report, r.RemoteAddr); err != nil {
		return receipt{}, err
	}
	return s.applyReport(&report)
}

func (s *Service) applyReport(r *api.Report) (receipt, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.fleet.AdmitReport(*r); err != nil {
		return receipt{}, atLimit(err)
	}
	defer s.announceChoicesLocked()
	if !s.fleet.Apply(*r, time.Now()) {
		return receipt{needModels: true}, nil
	}
	if r.Leaving {
		s.removeMailboxLocked(r.Node)
		return receipt{}, nil
	}
	got := receipt{box: s.mailboxLocked(r.Node), choices: r.ChoicesDigest}
	s.acknowledgeLocked(got.box, r.LastOrder)
	_, digest := s.fleet.Choices()
	hasNews := r.ChoicesDigest != "" && r.ChoicesDigest != digest && got.box.told != digest // One that cannot take them is not hurried again.
	got.box.told = digest
	if r.Wait && len(got.box.orders) == 0 && !hasNews {
		got.arrived = got.box.arrived
	}
	return got, nil
}

// checkReport also completes the peer URL with the sender's address.
func checkReport(r *api.Report, from string) error {
	tooSlow := func(speed float64) bool { return speed != 0 && speed < 1 }
	speeds := []float64{r.Speeds.Network, r.Speeds.Disk, r.Speeds.Device}
	err := cmp.Or(
		checkNode(r.Node),
		limit.Name("digest", r.Digest, maxDigest),
		limit.Name("mount", r.Mount, maxName),
		limit.Name("peer_url", r.PeerURL, maxURL),
		must(len(r.GPUs) <= maxGPUs, "the report is over the limit of %d gpus", maxGPUs),
		must(isSize(r.FreeBytes) && isSize(r.RoomBytes) && isSize(r.QueuedBytes), "sizes must be numbers of bytes"),
		must(!slices.ContainsFunc(speeds, tooSlow), "speeds must be bytes a second, or 0 if not measured"),
	)
	if err != nil {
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
		if err := checkGPU(g); err != nil {
			return err
		}
	}
	return cmp.Or(checkStarts(r), checkChoicesAndTasks(r), completePeerURL(r, from))
}

func checkStarts(r *api.Report) error {
	if max(len(r.StartCaches), len(r.EngineStarts)) > maxStartRows {
		return must(false, "the report is over the limit of %d start_caches, and as many engine_starts", maxStartRows)
	}
	for _, c := range r.StartCaches {
		err := cmp.Or(
			checkModel(c.Model),
			checkRevision(c.Revision),
			must(max(len(c.ID), len(c.SHA256)) <= maxDigest, "a start cache's id and sha256 have a limit of %d bytes", maxDigest),
			must(max(len(c.Program), len(c.Tenant), len(c.Namespace)) <= maxName, "a start cache's names have a limit of %d bytes", maxName),
			must(c.Bytes > 0 && isSize(c.Bytes), "a start cache's size must be a number of bytes"),
		)
		if err != nil {
			return err
		}
	}
	for _, e := range r.EngineStarts {
		inRange := min(e.ColdSeconds, e.WarmSeconds) >= 0 && max(e.ColdSeconds, e.WarmSeconds) <= maxSeconds
		if err := cmp.Or(checkModel(e.Model), must(inRange, "a start must take from 0 to %.0f seconds", maxSeconds)); err != nil {
			return err
		}
	}
	return nil
}

func checkHolding(h api.Holding) error {
	if err := cmp.Or(checkModel(h.Model), checkRevision(h.Revision)); err != nil {
		return err
	}
	hasTier := slices.Contains([]api.Tier{api.TierGPU, api.TierMemory, api.TierDisk, api.TierPartial, api.TierNone}, h.Tier)
	hasSizes := isSize(h.TotalBytes) && h.CachedBytes >= 0 && h.CachedBytes <= h.TotalBytes
	if !hasTier || !hasSizes {
		return must(false, "the model %q needs a tier, and cached_bytes from 0 to total_bytes", h.Model)
	}
	return nil
}

func checkGPU(g api.GPU) error {
	hasKind := slices.Contains([]string{api.GPUWhole, api.GPUSlice, api.GPUShared}, g.Kind)
	return cmp.Or(
		must(g.UUID != "" && hasKind, "each GPU needs a uuid, and a kind of whole, mig or shared"),
		limit.Name("a GPU's uuid", g.UUID, maxUUID),
	)
}

func completePeerURL(r *api.Report, from string) error {
	if r.PeerURL == "" {
		return nil
	}
	u, err := url.Parse(r.PeerURL)
	if err != nil || !slices.Contains([]string{"http", "https"}, u.Scheme) {
		return must(false, "peer_url must be an http or https URL")
	}
	if u.Hostname() == "" {
		host, _, _ := net.SplitHostPort(from)
		u.Host = net.JoinHostPort(host, u.Port())
		r.PeerURL = u.String()
	}
	return nil
}
