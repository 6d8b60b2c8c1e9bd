package kube

import (
	"encoding/json"
	"math"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
)

// ExtenderRoute is the one verb that the extender has. It only scores, and the
// scheduler ignores a failure to score.
const ExtenderRoute = "POST /v1/extender/prioritize"

const (
	// maxExtenderBytes leaves room for 5,000 whole Node objects, which come unless the
	// scheduler's config has nodeCacheCapable.
	maxExtenderBytes = 256 << 20
	maxExtenderNodes = 10_000
	maxNodeName      = 253
)

// Extender scores nodes for the scheduler. The scheduler cannot send a token, so
// it needs none, and has no side effects.
func Extender(hints Hints) http.Handler {
	gate := newGate("extender", maxExtenderBytes, 1<<20)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, leave, err := gate.enter(w, r)
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer leave()
		var args extenderArgs
		if err := args.read(body); err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		scores := make(extenderv1.HostPriorityList, len(args.nodes))
		for i, rating := range hints.Preferences(modelsOf(args.pod), args.nodes) {
			score := math.Round(rating * float64(extenderv1.MaxExtenderPriority))
			scores[i] = extenderv1.HostPriority{Host: args.nodes[i], Score: int64(score)}
		}
		httpjson.Reply(w, scores, nil)
	})
}

// extenderArgs is what is kept of the scheduler's ExtenderArgs.
type extenderArgs struct {
	pod   *corev1.Pod
	nodes []string
}

func (a *extenderArgs) read(body *limit.Stream) error {
	var names, ofObjects []string
	err := body.Object(func(key string) (err error) {
		switch strings.ToLower(key) { // Older schedulers write "pod" and "nodenames".
		case "pod":
			a.pod, err = readPod(body)
		case "nodenames":
			names, err = readNodes(body, readName)
		case "nodes":
			ofObjects, err = readNodeList(body)
		default:
			err = body.Skip()
		}
		return err
	})
	if err != nil {
		return limit.BadBody(err)
	}
	if a.pod == nil {
		return httpjson.Errorf(http.StatusBadRequest, "the request has no Pod; this route takes the scheduler's ExtenderArgs")
	}
	a.nodes = names
	if names == nil {
		a.nodes = ofObjects
	}
	return nil
}

func readPod(body *limit.Stream) (*corev1.Pod, error) {
	var text json.RawMessage
	if err := body.Decode(&text); err != nil {
		return nil, err
	}
	return decodePod(text)
}

// readNodeList gives the names of a NodeList's items.
func readNodeList(body *limit.Stream) (names []string, err error) {
	err = body.Object(func(key string) (err error) {
		if key != "items" {
			return body.Skip()
		}
		names, err = readNodes(body, readNameOfObject)
		return err
	})
	return names, err
}

// readNodes reads a list, and keeps the name of each item.
func readNodes(body *limit.Stream, readItem func(*limit.Stream) (string, error)) (names []string, err error) {
	err = body.List(func() error {
		if len(names) == maxExtenderNodes {
			return limit.TooLarge("the request", "%d nodes", maxExtenderNodes)
		}
		name, err := readItem(body)
		if err != nil {
			return err
		}
		names = append(names, name)
		return limit.Name("a node's name", name, maxNodeName)
	})
	return names, err
}

func readName(body *limit.Stream) (name string, err error) {
	err = body.Decode(&name)
	return name, err
}

func readNameOfObject(body *limit.Stream) (string, error) {
	var node struct{ Metadata struct{ Name string } }
	err := body.Decode(&node)
	return node.Metadata.Name, err
}
