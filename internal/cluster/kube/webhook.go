package kube

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
)

// WebhookRoute is where the API server sends new pods.
const WebhookRoute = "POST /v1/webhook/pods"

const (
	maxReviewBytes = 32 << 20
	maxReviewName  = 253 // Of its UID, kind and version, which the answer repeats.
)

// Webhook makes a pod prefer the nodes whose labels say that they have its models, and has `stoke run`
// start the containers that ask for a start cache. It allows every pod, and only ever adds. So a pod that is past a limit,
// or has preferences of its own, gets a warning and no refusal.
func Webhook(hints Hints) http.Handler {
	gate := newGate("webhook", maxReviewBytes, 128<<10)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, leave, err := gate.enter(w, r)
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer leave()
		var in review
		err = in.read(body)
		if in.uid == "" {
			notReview := httpjson.Errorf(http.StatusBadRequest, "the request is not an AdmissionReview; this route is for the API server")
			httpjson.Reply(w, nil, cmp.Or(limit.BadBody(err), notReview))
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // A sender that is cut short may never read its answer.

		answer := &admissionv1.AdmissionResponse{UID: types.UID(in.uid), Allowed: true}
		if err == nil && in.operation == string(admissionv1.Create) {
			err = mutate(answer, in.object, hints)
		}
		if refusal, ok := errors.AsType[*api.Error](err); ok {
			answer.Warnings = append(answer.Warnings, "Stoke added no node affinity: "+refusal.Message)
		}
		httpjson.Reply(w, admissionv1.AdmissionReview{TypeMeta: in.TypeMeta, Response: answer}, nil)
	})
}

// A review is what is kept of an AdmissionReview. The API server writes the UID before
// the object, so it is known even if the object is too large.
type review struct {
	metav1.TypeMeta
	uid, operation string
	object         json.RawMessage
}

func (r *review) read(body *limit.Stream) error {
	readShort := func(key string, into *string) error {
		text, err := readName(body)
		if err := cmp.Or(err, limit.Name(key, text, maxReviewName)); err != nil {
			return err
		}
		*into = text
		return nil
	}
	readRequestField := func(key string) error {
		switch key {
		case "uid":
			return readShort(key, &r.uid)
		case "operation":
			return readShort(key, &r.operation)
		case "object":
			return body.Decode(&r.object)
		}
		return body.Skip()
	}
	return body.Object(func(key string) error {
		switch key {
		case "kind":
			return readShort(key, &r.Kind)
		case "apiVersion":
			return readShort(key, &r.APIVersion)
		case "request":
			return body.Object(readRequestField)
		}
		return body.Skip()
	})
}

// mutate gives the reason why there is no affinity, if a user should know it.
func mutate(answer *admissionv1.AdmissionResponse, object json.RawMessage, hints Hints) error {
	fields, err := decodeFields(object)
	if fields == nil {
		return err
	}
	patch, err := fields.wishedAffinity(hints)
	launching, warnings := launchPatch(fields, object)
	answer.Warnings = warnings
	if patch = append(patch, launching...); patch != nil {
		answer.Patch, _ = json.Marshal(patch) // It holds only API types.
		answer.PatchType = new(admissionv1.PatchTypeJSONPatch)
	}
	return err
}

func (fields *podFields) wishedAffinity(hints Hints) ([]addition, error) {
	wish := strings.ToLower(strings.TrimSpace(fields.Metadata.Annotations.Affinity))
	patch := affinityPatch(fields.pod(), hints)
	if patch == nil || wish == "never" {
		return nil, nil
	}
	if wish != "" && wish != "always" {
		return nil, httpjson.Errorf(http.StatusBadRequest, "stoke.dev/affinity is %.20q; write always or never", wish)
	}
	if own := fields.softConstraint(); own != "" && wish == "" {
		const text = "it could cost the pod its own %s; annotate stoke.dev/affinity: always, or never"
		return nil, httpjson.Errorf(http.StatusConflict, text, own)
	}
	return patch, nil
}

// softConstraint names something of the pod's own that a preference for a model's nodes could beat, or is empty.
// The scheduler adds all preferences up. Karpenter, which can make no node with a model's label, drops a pod's
// first required terms and its soft pod affinity before it drops that preference.
func (fields *podFields) softConstraint() string {
	for _, spread := range fields.Spec.Spread {
		if spread.WhenUnsatisfiable == corev1.ScheduleAnyway {
			return "soft topology spread"
		}
	}
	affinity := fields.Spec.Affinity
	switch {
	case affinity == nil:
		return ""
	case len(affinity.Near.Preferred)+len(affinity.Apart.Preferred) > 0:
		return "preferred pod affinity"
	case affinity.Node == nil:
		return ""
	case len(affinity.Node.Required.Terms) > 1:
		return "choice of required nodes"
	case slices.ContainsFunc(affinity.Node.Preferred, isPodsOwn):
		return "preferred nodes"
	}
	return ""
}

func isPodsOwn(term corev1.PreferredSchedulingTerm) bool {
	isOthers := func(r corev1.NodeSelectorRequirement) bool { return !strings.HasPrefix(r.Key, labelPrefix) }
	return len(term.Preference.MatchFields) > 0 || slices.ContainsFunc(term.Preference.MatchExpressions, isOthers)
}

type addition struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`
}

// tierWeights add up to 100 for a model on the GPU.
var tierWeights = []struct {
	weight int32
	tiers  []string
}{{80, []string{"disk", "memory", "gpu"}}, {10, []string{"memory", "gpu"}}, {10, []string{"gpu"}}}

// affinityPatch adds to the pod's own affinity, and never rewrites it: that may
// have fields that these types lack.
func affinityPatch(pod *corev1.Pod, hints Hints) (patch []addition) {
	const list = "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution"
	var have []corev1.PreferredSchedulingTerm
	var missing []addition
	switch a := pod.Spec.Affinity; {
	case a == nil:
		missing = append(missing, addition{"add", "/spec/affinity", struct{}{}})
		fallthrough
	case a.NodeAffinity == nil:
		missing = append(missing, addition{"add", "/spec/affinity/nodeAffinity", struct{}{}})
	default:
		have = a.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
	}
	if len(have) == 0 {
		missing = append(missing, addition{"add", list, []any{}})
	}
	for _, model := range modelsOf(pod) {
		label := labelOf(hints.Name(model))
		for _, t := range tierWeights {
			inTiers := corev1.NodeSelectorRequirement{Key: label, Operator: corev1.NodeSelectorOpIn, Values: t.tiers}
			term := corev1.PreferredSchedulingTerm{
				Weight:     t.weight,
				Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{inTiers}},
			}
			same := func(other corev1.PreferredSchedulingTerm) bool {
				return other.Weight == term.Weight && reflect.DeepEqual(other, term)
			}
			if !slices.ContainsFunc(have, same) {
				have = append(have, term)
				patch = append(patch, addition{"add", list + "/-", term})
			}
		}
	}
	if patch == nil {
		return nil
	}
	return append(missing, patch...)
}
