// Package kube is the only part of Stoke that knows Kubernetes.
//
// Beside the hint service it runs a scheduler extender, a webhook and node labels
// that steer a stock scheduler, and a watch that starts a bound pod's prefetch.
// Beside a daemon it runs the CSI driver. None of it can keep a pod from being
// scheduled.
package kube

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stoke.dev/stoke/api"
)

// The names that users write.
const (
	Annotation       = "stoke.dev/models"
	attachAnnotation = "stoke.dev/attach"
	DriverName       = "csi.stoke.dev"
	labelPrefix      = "models.stoke.dev/"
)

// These bound the work that one pod's author can ask for.
const (
	maxPodModels = 16
	maxModelName = 1024
)

// Hints is the hint service, as this package needs it.
type Hints interface {
	// Name gives a model's name without a mount, a file or a revision.
	Name(model string) string
	// Preferences rates each node from 0 to 1, and changes nothing.
	Preferences(models, nodes []string) []float64
	// Complete lists the models that a node has whole, largest first.
	Complete(node string) (models []api.Holding, live bool)
	// Live reports whether a node has been heard from lately.
	Live(node string) bool
	// Prewarm and GiveWay fail only while too many orders are waiting.
	Prewarm(api.PrewarmRequest) (api.Locality, error)
	// GiveWay has a node free its GPUs of idle models, but for those that a pod of the namespace attaches to.
	GiveWay(node, namespace string, keep []string) error
}

// A modelList has the first few usable names, each once.
type modelList []string

func (l *modelList) add(name string) (added bool) {
	name = strings.TrimSpace(name)
	usable := name != "" && len(name) <= maxModelName
	if !usable || len(*l) == maxPodModels || slices.Contains(*l, name) {
		return false
	}
	*l = append(*l, strings.Clone(name)) // It may be a small part of an annotation.
	return true
}

// modelsOf gives the models that a pod names, by annotation or by volume.
func modelsOf(pod *corev1.Pod) []string {
	var models modelList
	for name := range strings.FieldsFuncSeq(pod.Annotations[Annotation], func(r rune) bool { return r == ',' || r == '\n' }) {
		models.add(name)
	}
	for _, v := range pod.Spec.Volumes {
		if v.CSI != nil && v.CSI.Driver == DriverName {
			models.add(v.CSI.VolumeAttributes["model"])
		}
	}
	return models
}

// attachedBy gives the models that a pod says it attaches to.
func attachedBy(pod *corev1.Pod) []string {
	if all, _ := strconv.ParseBool(pod.Annotations[attachAnnotation]); all { // Anything else is false.
		return modelsOf(pod)
	}
	var models modelList
	for _, v := range pod.Spec.Volumes {
		if v.CSI == nil || v.CSI.Driver != DriverName {
			continue
		}
		if with, _ := extrasOf(v.CSI.VolumeAttributes); with.attach { // The driver refuses a wrong value.
			models.add(v.CSI.VolumeAttributes["model"])
		}
	}
	return models
}

var notInLabels = regexp.MustCompile(`[^A-Za-z0-9._]+`)

// labelOf gives a model's node label. A label's name has at most 63 plain
// characters, so it is a readable part of the model's name and a hash of all of it.
func labelOf(model string) string {
	sum := sha256.Sum256([]byte(model))
	slug := notInLabels.ReplaceAllString(model, "-")
	slug = strings.Trim(slug[:min(len(slug), 50)], "-._")
	return labelPrefix + strings.TrimPrefix(slug+"-"+hex.EncodeToString(sum[:6]), "-")
}
