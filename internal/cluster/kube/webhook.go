package kube

import (
	"encoding/json"
	"net/http"
	"reflect"
	"slices"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"

	"stoke.dev/stoke/internal/util/httpjson"
)

// WebhookRoute is where the API server sends new pods.
const WebhookRoute = "POST /v1/webhook/pods"

const maxReviewBytes = 8 << 20

// Webhook makes a pod prefer the nodes whose labels say that they have its models.
// It allows every pod, and only ever adds preferences.
func Webhook(hints Hints) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		err := httpjson.Decode(w, r, &review, maxReviewBytes, false)
		if err == nil && review.Request == nil {
			err = httpjson.Errorf(http.StatusBadRequest, "the request is not an AdmissionReview; this route is for the API server")
		}
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		answer := &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		var pod corev1.Pod
		if review.Request.Operation == admissionv1.Create && json.Unmarshal(review.Request.Object.Raw, &pod) == nil {
			if patch := affinityPatch(&pod, hints); patch != nil {
				answer.Patch, _ = json.Marshal(patch) // It holds only API types.
				answer.PatchType = new(admissionv1.PatchTypeJSONPatch)
			}
		}
		httpjson.Reply(w, admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: answer}, nil)
	})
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
		for _, t := range tierWeights {
			term := corev1.PreferredSchedulingTerm{Weight: t.weight, Preference: corev1.NodeSelectorTerm{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: labelOf(hints.Name(model)), Operator: corev1.NodeSelectorOpIn, Values: t.tiers}},
			}}
			if !slices.ContainsFunc(have, func(other corev1.PreferredSchedulingTerm) bool { return reflect.DeepEqual(other, term) }) {
				have, patch = append(have, term), append(patch, addition{"add", list + "/-", term})
			}
		}
	}
	if patch == nil {
		return nil
	}
	return append(missing, patch...)
}
