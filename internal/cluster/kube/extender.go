package kube

import (
	"math"
	"net/http"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"stoke.dev/stoke/internal/util/httpjson"
)

// ExtenderRoute is the one verb that the extender has. It only scores, and the
// scheduler ignores a failure to score.
const ExtenderRoute = "POST /v1/extender/prioritize"

// maxExtenderBytes leaves room for whole Node objects, which come unless the
// scheduler's config has nodeCacheCapable.
const maxExtenderBytes = 32 << 20

// Extender scores nodes for the scheduler. The scheduler cannot send a token, so
// it needs none, and has no side effects.
func Extender(hints Hints) http.Handler {
	turns := make(chan struct{}, 4) // The route is open, so the memory of its bodies is bounded.
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
		case <-r.Context().Done():
			return
		}
		var args extenderv1.ExtenderArgs
		err := httpjson.Decode(w, r, &args, maxExtenderBytes, false)
		if err == nil && args.Pod == nil {
			err = httpjson.Errorf(http.StatusBadRequest, "the request has no Pod; this route takes the scheduler's ExtenderArgs")
		}
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		var nodes []string
		if args.NodeNames != nil {
			nodes = *args.NodeNames
		} else if args.Nodes != nil {
			for i := range args.Nodes.Items {
				nodes = append(nodes, args.Nodes.Items[i].Name)
			}
		}
		scores := make(extenderv1.HostPriorityList, len(nodes))
		for i, rating := range hints.Preferences(modelsOf(args.Pod), nodes) {
			scores[i] = extenderv1.HostPriority{Host: nodes[i], Score: int64(math.Round(rating * float64(extenderv1.MaxExtenderPriority)))}
		}
		httpjson.Reply(w, scores, nil)
	})
}
