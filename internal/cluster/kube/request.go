package kube

// How the extender and the webhook read a request. Anyone may send one, so they keep
// only the few fields that they use, and never decode a whole Kubernetes object.

import (
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	kubejson "k8s.io/apimachinery/pkg/util/json"

	"stoke.dev/stoke/internal/util/limit"
)

const (
	maxPodItems = 1 << 15 // Containers, variables, volumes and the items of every other list.

	// valueCopies is how many times its own size a value takes while it is read: in a buffer
	// that doubles, as a pod's text, and decoded.
	valueCopies = 5
)

// A gate admits the requests of one route by the memory that they may take.
type gate struct {
	budget    *limit.Budget
	maxBytes  int64 // Of a body, which is streamed.
	baseBytes int64 // What a request may take besides the value that is being read.
}

func newGate(route string, maxBytes, baseBytes int64) gate {
	const size = 16 << 20
	name := fmt.Sprintf("%d MiB of requests to the %s", size>>20, route)
	return gate{limit.NewBudget(name, size, time.Second), maxBytes, baseBytes}
}

// enter gives a request's body. leave is to be called when the answer has been written.
func (g gate) enter(w http.ResponseWriter, r *http.Request) (body *limit.Stream, leave func(), err error) {
	length, err := limit.Length(r, g.maxBytes)
	if err != nil {
		return nil, nil, err
	}
	// A short list of empty items is the costliest text for its size.
	items := min(length/2, maxPodItems)
	leave, err = g.budget.Take(r.Context(), g.baseBytes+valueCopies*min(length, limit.MaxValue)+items*podItemBytes)
	if err != nil {
		return nil, nil, err
	}
	r.Body = http.MaxBytesReader(w, r.Body, g.maxBytes)
	return limit.NewStream(r.Body), leave, nil
}

// podItemBytes is the most that an item of podFields' lists takes, in a slice that is growing.
const podItemBytes = 128

// podFields is the part of a pod that names its models, and says where it would rather run.
type podFields struct {
	Metadata struct {
		Annotations struct {
			Models   string `json:"stoke.dev/models"`
			Affinity string `json:"stoke.dev/affinity"`
		} `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		Volumes []struct {
			Name string `json:"name"`
			CSI  *struct {
				Driver     string `json:"driver"`
				Attributes struct {
					Model      string `json:"model"`
					StartCache string `json:"startCache"`
				} `json:"volumeAttributes"`
			} `json:"csi"`
		} `json:"volumes"`
		Affinity *struct {
			Node *struct {
				Preferred []corev1.PreferredSchedulingTerm `json:"preferredDuringSchedulingIgnoredDuringExecution"`
				Required  struct {
					Terms []struct{} `json:"nodeSelectorTerms"`
				} `json:"requiredDuringSchedulingIgnoredDuringExecution"`
			} `json:"nodeAffinity"`
			Near  podPreferences `json:"podAffinity"`
			Apart podPreferences `json:"podAntiAffinity"`
		} `json:"affinity"`
		Spread []struct {
			WhenUnsatisfiable corev1.UnsatisfiableConstraintAction `json:"whenUnsatisfiable"`
		} `json:"topologySpreadConstraints"`
	} `json:"spec"`
}

type podPreferences struct {
	Preferred []struct{} `json:"preferredDuringSchedulingIgnoredDuringExecution"`
}

// decodeFields gives nil for null.
func decodeFields(text json.RawMessage) (*podFields, error) {
	if _, err := limit.CountItems("the pod", text, maxPodItems); err != nil {
		return nil, err
	}
	var fields *podFields
	if err := kubejson.Unmarshal(text, &fields); err != nil { // Its keys match by case.
		return nil, err
	}
	return fields, nil
}

// decodePod gives a pod with only its models and its preferred nodes, or nil for null.
func decodePod(text json.RawMessage) (*corev1.Pod, error) {
	fields, err := decodeFields(text)
	if fields == nil {
		return nil, err
	}
	return fields.pod(), nil
}

func (fields *podFields) pod() *corev1.Pod {
	pod := &corev1.Pod{}
	pod.Annotations = map[string]string{Annotation: fields.Metadata.Annotations.Models}
	var models modelList
	for _, v := range fields.Spec.Volumes {
		if v.CSI != nil && v.CSI.Driver == DriverName && models.add(v.CSI.Attributes.Model) {
			source := &corev1.CSIVolumeSource{Driver: DriverName, VolumeAttributes: map[string]string{"model": v.CSI.Attributes.Model}}
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{CSI: source}})
		}
	}
	if affinity := fields.Spec.Affinity; affinity != nil {
		pod.Spec.Affinity = &corev1.Affinity{}
		if affinity.Node != nil {
			pod.Spec.Affinity.NodeAffinity = &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: affinity.Node.Preferred}
		}
	}
	return pod
}
