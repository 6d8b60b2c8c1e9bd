package kube

import (
	"context"
	"encoding/json"
	"strings"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"stoke.dev/stoke/internal/util/backoff"
)

const (
	maxLabels  = 100 // On one node. Its largest models get them.
	labelEvery = time.Second

	// silenceLimit is how long a node keeps its labels without a report. Its daemon may be
	// restarting or pulling a new image, or this service may be new.
	silenceLimit = 5 * time.Minute
)

// Label keeps each node labelled with the models that it has whole, until ctx
// ends. The hint service does it, since RBAC cannot limit a daemon to its own Node.
// Copies of the service write the same labels, and so need no leader.
func (c *Cluster) Label(ctx context.Context, hints Hints) {
	nodes := c.watch(ctx, "nodes", &corev1.Node{}, fields.Everything(), slimNode, func() {})
	heard := map[string]time.Time{} // When each node was last live, or was first seen.
	complaints := rate.Sometimes{Interval: time.Minute}
	for ctx.Err() == nil {
		labels := map[string]string{} // By model, so that each is hashed once a pass.
		var working time.Duration
		stillHeard := map[string]time.Time{} // Without the nodes that have gone.
		for _, object := range nodes.List() {
			node := object.(*corev1.Node)
			began := time.Now()
			last, isKnown := heard[node.Name]
			if !isKnown || hints.Live(node.Name) {
				last = began
			}
			stillHeard[node.Name] = last
			changes := labelChanges(node, hints, labels, began.Sub(last) > silenceLimit)
			working += time.Since(began)
			if len(changes) == 0 {
				continue
			}
			if err := c.patchLabels(ctx, node.Name, changes); err != nil && ctx.Err() == nil {
				complaints.Do(func() {
					c.log.Warn("cannot label a node; check that the service may patch nodes", "node", node.Name, "cause", err)
				})
			}
		}
		heard = stillHeard
		backoff.Sleep(ctx, max(labelEvery, 20*working)) // In a large fleet, at most a twentieth of a core.
	}
}

// slimNode cuts a node down to its name and Stoke's labels.
func slimNode(object any) (any, error) {
	node, ok := object.(*corev1.Node)
	if !ok {
		return object, nil
	}
	labels := map[string]string{} // The node's own map would not shrink.
	for key, value := range node.Labels {
		if strings.HasPrefix(key, labelPrefix) {
			labels[key] = value
		}
	}
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, ResourceVersion: node.ResourceVersion, Labels: labels}}, nil
}

// labelChanges gives a merge patch of the node's labels, in which nil removes one.
func labelChanges(node *corev1.Node, hints Hints, labels map[string]string, silentTooLong bool) map[string]any {
	models, live := hints.Complete(node.Name)
	if !live && !silentTooLong {
		return nil
	}
	changes := map[string]any{}
	for key := range node.Labels {
		changes[key] = nil
	}
	for _, m := range models[:min(len(models), maxLabels)] {
		if labels[m.Model] == "" {
			labels[m.Model] = labelOf(m.Model)
		}
		if key := labels[m.Model]; node.Labels[key] == string(m.Tier) {
			delete(changes, key)
		} else {
			changes[key] = m.Tier
		}
	}
	return changes
}

func (c *Cluster) patchLabels(ctx context.Context, node string, changes map[string]any) error {
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"labels": changes}}) // Strings always encode.
	return c.api.Patch(types.MergePatchType).Resource("nodes").Name(node).Timeout(10 * time.Second).Body(patch).Do(ctx).Error()
}
