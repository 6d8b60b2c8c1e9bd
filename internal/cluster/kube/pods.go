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

// Prefetch has a node pull a pod's models as soon as the pod is bound to it, so
// that they arrive while its image does. If the pod takes a GPU, other idle models
// give way. It runs until ctx ends.
func (c *Cluster) Prefetch(ctx context.Context, hints Hints) {
	bound := make(chan struct{}, 1)
	pods := c.watch(ctx, "pods", &corev1.Pod{}, fields.ParseSelectorOrDie("status.phase=Pending,spec.nodeName!="), func(object any) (any, error) {
		pod, ok := object.(*corev1.Pod)
		if !ok {
			return object, nil
		}
		return &corev1.Pod{Spec: corev1.PodSpec{NodeName: pod.Spec.NodeName}, ObjectMeta: metav1.ObjectMeta{
			Name: pod.Name, Namespace: pod.Namespace, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
			Annotations: map[string]string{Annotation: strings.Join(modelsOf(pod), ","), takesGPU: gpuOf(pod)},
		}}, nil
	}, func() {
		select {
		case bound <- struct{}{}:
		default:
		}
	})

	// A pod whose node has not reported yet, as on a new machine, is tried again.
	for done := map[types.UID]bool{}; ctx.Err() == nil; sleep(ctx, time.Second, bound) {
		stillDone := map[types.UID]bool{}
		for _, object := range pods.List() {
			pod := object.(*corev1.Pod)
			models := modelsOf(pod)
			if stillDone[pod.UID] = done[pod.UID] || len(models) == 0 && pod.Annotations[takesGPU] == ""; stillDone[pod.UID] {
				continue
			}
			if _, stillDone[pod.UID] = hints.Complete(pod.Spec.NodeName); stillDone[pod.UID] {
				if pod.Annotations[takesGPU] != "" {
					hints.GiveWay(pod.Spec.NodeName, models)
				}
				for _, model := range models {
					hints.Prewarm(api.PrewarmRequest{Model: model, Nodes: []string{pod.Spec.NodeName}})
				}
			}
		}
		done = stillDone
	}
}
