package kube

import (
	"context"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"stoke.dev/stoke/api"
)

// takesGPU is a note on the cut-down copy of a pod.
const takesGPU = "stoke.dev/takes-gpu"

// gpuOf names the GPU resource that a pod asks for, or is empty.
func gpuOf(pod *corev1.Pod) string {
	for _, container := range pod.Spec.Containers {
		for name, amount := range container.Resources.Limits {
			if strings.HasPrefix(string(name), "nvidia.com/") && !amount.IsZero() {
				return string(name)
			}
		}
	}
	return pod.Annotations[takesGPU] // Kept if the pod is cut down twice.
}

// slimPod cuts a pod down to what Prefetch needs.
func slimPod(object any) (any, error) {
	pod, ok := object.(*corev1.Pod)
	if !ok {
		return object, nil
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: pod.Name, Namespace: pod.Namespace, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
			Annotations: map[string]string{Annotation: strings.Join(modelsOf(pod), ","), takesGPU: gpuOf(pod)},
		},
		Spec: corev1.PodSpec{NodeName: pod.Spec.NodeName},
	}, nil
}

// Prefetch has a node pull a pod's models as soon as the pod is bound to it, so
// that they arrive while its image does. If the pod takes a GPU, other idle models
// give way. It runs until ctx ends.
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
			pod := object.(*corev1.Pod)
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
func orderFor(pod *corev1.Pod, hints Hints) bool {
	node, models, hasGPU := pod.Spec.NodeName, modelsOf(pod), pod.Annotations[takesGPU] != ""
	if len(models) == 0 && !hasGPU {
		return true
	}
	if !hints.Live(node) {
		return false
	}
	if hasGPU && hints.GiveWay(node, models) != nil {
		return false
	}
	for _, model := range models {
		if _, err := hints.Prewarm(api.PrewarmRequest{Model: model, Nodes: []string{node}}); err != nil {
			return false
		}
	}
	return true
}
