package errand

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
)

// A script is a hint service that is never dialled. Node "a" is the one that it chooses.
type script struct {
	// nodes gives the live nodes, once so much time has passed and so many orders have come.
	nodes   func(passed time.Duration, orders int) []api.NodeTask
	downFor time.Duration // After the first order.
	began   time.Time
	orders  int
}

func (s *script) RoundTrip(r *http.Request) (*http.Response, error) {
	passed := time.Since(s.began)
	if s.orders > 0 && passed < s.downFor {
		return nil, errors.New("the service is down")
	}
	var answer any = api.Locality{Revision: "old", Nodes: []api.NodeScore{{Node: "a"}}}
	switch r.URL.Path {
	case "/v1/prewarm":
		s.orders++
	case "/v1/use":
		s.orders++
		answer = api.Chosen{Choice: api.Choice{Model: "m", Revision: "old"}, Task: "use"}
	case "/v1/tasks":
		answer = api.Tasks{Nodes: s.nodes(passed, s.orders)}
	}
	reply := httptest.NewRecorder()
	err := json.NewEncoder(reply).Encode(answer)
	return reply.Result(), err
}

func (s *script) call(call func(*client.Hints) error) error {
	return call(client.NewHints("http://127.0.0.1", client.HintsOptions{HTTPClient: &http.Client{Transport: s}}))
}

func says(task api.Task) []api.NodeTask { return []api.NodeTask{{Node: "a", Task: task}} }

func always(nodes []api.NodeTask) func(time.Duration, int) []api.NodeTask {
	return func(time.Duration, int) []api.NodeTask { return nodes }
}

func TestOnlyANodesOwnWordIsSuccess(t *testing.T) {
	done := says(api.Task{State: api.TaskDone, Revision: "old"})
	afterAnHour := func(then []api.NodeTask) func(time.Duration, int) []api.NodeTask {
		return func(passed time.Duration, _ int) []api.NodeTask {
			if passed < time.Hour {
				return says(api.Task{State: api.TaskFetching})
			}
			return then
		}
	}
	ifAskedAgain := func(_ time.Duration, orders int) []api.NodeTask {
		if orders < 2 {
			return says(api.Task{})
		}
		return done
	}
	cases := map[string]struct {
		script
		failure string
	}{
		"done":             {script{nodes: always(done)}, ""},
		"slow":             {script{nodes: afterAnHour(done)}, ""},
		"order lost":       {script{nodes: ifAskedAgain}, ""},
		"service restarts": {script{nodes: ifAskedAgain, downFor: 10 * time.Second}, ""},
		"service gone":     {script{nodes: always(done), downFor: time.Hour}, "down"},
		"failed":           {script{nodes: always(says(api.Task{State: api.TaskFailed, Error: "no room"}))}, "on a: no room"},
		"silent":           {script{nodes: always(says(api.Task{}))}, "on a: it does not answer"},
		"node dies":        {script{nodes: afterAnHour(nil)}, "on a: it does not answer"},
		"no nodes":         {script{nodes: always(nil)}, "answer"},
		"too old":          {script{nodes: always([]api.NodeTask{{Node: "a", TooOld: true}})}, "upgrade it"},
		"another revision": {script{nodes: always(says(api.Task{State: api.TaskDone, Revision: "new"}))}, "the revision new"},
	}
	errands := map[string]func(*testing.T, Service) error{
		"prewarm": func(t *testing.T, service Service) error {
			_, err := Prewarm(t.Context(), service, api.PrewarmRequest{Model: "m"}, true)
			return err
		},
		"use": func(t *testing.T, service Service) error {
			_, _, err := Use(t.Context(), service, api.UseRequest{Model: "m@old"})
			return err
		},
	}
	for name, c := range cases {
		for verb, run := range errands {
			t.Run(verb+"/"+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					service := c.script
					service.began = time.Now()
					err := run(t, service.call)
					if (err == nil) != (c.failure == "") || err != nil && !strings.Contains(err.Error(), c.failure) {
						t.Errorf("got %v, want %q", err, c.failure)
					}
				})
			})
		}
	}
}
