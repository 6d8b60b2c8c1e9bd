package kube

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"stoke.dev/stoke/api"
)

// An arrival is what Prefetch needs of a pod.
type arrival struct {
	metav1.ObjectMeta
	node             string
	models, attached []string
	takesGPU         bool
}

// takesGPU counts any resource claim, since only the claim's own object says what it is for.
func takesGPU(pod *corev1.Pod) bool {
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for name, amount := range container.Resources.Limits {
			if strings.HasPrefix(string(name), "nvidia.com/") && !amount.IsZero() {
				return true
			}
		}
	}
	return len(pod.Spec.ResourceClaims) > 0
}

// slimPod cuts a pod down to its arrival.
func slimPod(object any) (any, error) {
	pod, ok := object.(*corev1.Pod)
	if !ok {
		return object, nil
	}
	return &arrival{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name, Namespace: pod.Namespace, UID: pod.UID, ResourceVersion: pod.ResourceVersion},
		node:       pod.Spec.NodeName, models: modelsOf(pod), attached: attachedBy(pod), takesGPU: takesGPU(pod),
	}, nil
}

// Prefetch has a node pull a pod's models as soon as the pod is bound to it, so
// that they arrive while its image does. If the pod takes a GPU, the idle models
// that it does not attach to give way. It runs until ctx ends.
func (c *Cluster) Prefetch(ctx context.Context, hints Hints) {
	bound := make(chan struct{}, 1)
	starting := fields.ParseSelectorOrDie("status.phase=Pending,spec.nodeName!=")
	pods := c.watch(ctx, "pods", &corev1.Pod{}, starting, slimPod, func() {
		select {
		case bound <- struct{}{}:
		default:
		}
	})

	done := map[types.UID]bool{}
	for ctx.Err() == nil {
		stillDone := map[types.UID]bool{} // Without the pods that have started.
		for _, object := range pods.List() {
			pod := object.(*arrival)
			stillDone[pod.UID] = done[pod.UID] || orderFor(pod, hints)
		}
		done = stillDone
		select {
		case <-time.After(time.Second):
		case <-bound:
		case <-ctx.Done():
		}
	}
}

// orderFor sends a pod's node its orders. It is false if that should be tried again:
// the node has not reported yet, as on a new machine, or too many orders are waiting.
func orderFor(pod *arrival, hints Hints) bool {
	if len(pod.models) == 0 && !pod.takesGPU {
		return true
	}
	if !hints.Live(pod.node) {
		return false
	}
	if pod.takesGPU && hints.GiveWay(pod.node, pod.Namespace, pod.attached) != nil {
		return false
	}
	for _, model := range pod.models {
		if _, err := hints.Prewarm(api.PrewarmRequest{Model: model, Nodes: []string{pod.node}}); err != nil {
			return false
		}
	}
	return true
}
