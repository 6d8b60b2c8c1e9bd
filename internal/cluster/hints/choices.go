package hints

// `stoke use` on the fleet, and the tasks that nodes report.

import (
	"cmp"
	"errors"
	"net/http"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
	"stoke.dev/stoke/placement"
)

// Limits on one report.
const (
	maxChoices   = 4096
	maxTasks     = 4096
	maxTaskError = 2048
	maxExact     = 4096
)

func checkChoicesAndTasks(r *api.Report) error {
	err := cmp.Or(
		limit.Name("choices_digest", r.ChoicesDigest, maxDigest),
		must(len(r.Choices) <= maxChoices && len(r.Tasks) <= maxTasks, "the report is over the limit of %d choices or tasks", maxChoices),
	)
	for _, c := range r.Choices {
		err = cmp.Or(err, checkModel(c.Model))
		if c.Revision != "" {
			err = cmp.Or(err, checkRevision(c.Revision))
		}
	}
	for _, t := range r.Tasks {
		isShort := max(len(t.ID), len(t.State), len(t.Revision)) <= maxDigest && len(t.Error) <= maxTaskError && len(t.Exact) <= maxExact
		err = cmp.Or(err, must(isShort, "a task has a limit of %d bytes in its error, and %d in its id", maxTaskError, maxDigest))
	}
	return err
}

func choiceBytes(choices []api.Choice) (bytes int) {
	for _, c := range choices {
		bytes += 128 + limit.QuotedLen(c.Model)
	}
	return bytes
}

// choicesFor gives the fleet's to a node whose own differ.
func (s *Service) choicesFor(digest string) []api.Choice {
	s.mu.RLock()
	defer s.mu.RUnlock()
	list, own := s.fleet.Choices()
	if digest == "" || digest == own {
		return nil
	}
	return list
}

// announceChoicesLocked ends the waits of all reports, if the choices have changed.
func (s *Service) announceChoicesLocked() {
	_, digest := s.fleet.Choices()
	if digest == s.announced {
		return
	}
	s.announced = digest
	for _, box := range s.mailboxes {
		box.wake()
	}
}

func (s *Service) use(_ *http.Request, req api.UseRequest) (api.Chosen, error) {
	if err := checkModel(req.Model); err != nil {
		return api.Chosen{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.announceChoicesLocked()
	chosen, err := s.fleet.Use(req, time.Now())
	if errors.Is(err, placement.ErrNotHeld) {
		return chosen, httpjson.Errorf(http.StatusPreconditionFailed, "%v", err)
	}
	return chosen, must(err == nil, "%v", err)
}

func (s *Service) choices(*http.Request) (api.Choices, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	list, _ := s.fleet.Choices()
	return api.Choices{Choices: append([]api.Choice{}, list...)}, nil
}

// gatherFor is how long the nodes take to find a service that has started.
const gatherFor = 2 * time.Second

func (s *Service) tasks(r *http.Request) (api.Tasks, error) {
	if time.Since(s.began) < gatherFor {
		const text = "the service has just started, and nodes are still reporting; ask again"
		return api.Tasks{}, httpjson.Errorf(http.StatusServiceUnavailable, text)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return api.Tasks{Nodes: s.fleet.Tasks(r.URL.Query().Get("id"), time.Now())}, nil
}
