package kube

// How the webhook puts `stoke run` in front of a container's command. The program comes with the volume.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	kubejson "k8s.io/apimachinery/pkg/util/json"
)

// Start caches are unpacked in an emptyDir, since a container's own filesystem may be read-only.
const (
	scratchVolume = "stoke-start-cache"
	scratchPath   = "/var/tmp/stoke"

	maxLaunched  = 16   // Containers of one pod.
	maxLaunchArg = 1024 // Bytes of what is repeated in the patch.
)

// containerFields is the part of a container that says how to start it, and when it is ready.
type containerFields struct {
	Name    string   `json:"name"`
	Image   string   `json:"image"`
	Command []string `json:"command"`
	Ports   []struct {
		Name   string `json:"name"`
		Number int    `json:"containerPort"`
	} `json:"ports"`
	Mounts    []mountFields `json:"volumeMounts"`
	Readiness *probeFields  `json:"readinessProbe"`
	Startup   *probeFields  `json:"startupProbe"`
}

type mountFields struct {
	Name        string `json:"name"`
	Path        string `json:"mountPath"`
	SubPath     string `json:"subPath"`
	SubPathExpr string `json:"subPathExpr"`
}

type probeFields struct {
	HTTP *probeTarget `json:"httpGet"`
	TCP  *probeTarget `json:"tcpSocket"`
	GRPC *probeTarget `json:"grpc"`
}

type probeTarget struct {
	Scheme string             `json:"scheme"`
	Host   string             `json:"host"`
	Port   intstr.IntOrString `json:"port"`
	Path   string             `json:"path"`
}

// launchPatch wraps each container that mounts a volume with startCache. A second call adds nothing.
func launchPatch(fields *podFields, object json.RawMessage) (patch []addition, warnings []string) {
	asking := map[string]bool{}
	hasScratch := false
	for _, v := range fields.Spec.Volumes {
		hasScratch = hasScratch || v.Name == scratchVolume
		if v.CSI == nil || v.CSI.Driver != DriverName {
			continue
		}
		if on, _ := isOn("startCache", v.CSI.Attributes.StartCache); on { // The driver refuses a wrong value.
			asking[v.Name] = true
		}
	}
	var pod struct {
		Spec struct {
			Containers []*containerFields `json:"containers"`
		} `json:"spec"`
	}
	if len(asking) == 0 || kubejson.Unmarshal(object, &pod) != nil {
		return nil, nil
	}

	concerned := 0
	for i, c := range pod.Spec.Containers {
		if c == nil || concerned == maxLaunched {
			continue
		}
		mounts := slices.DeleteFunc(slices.Clone(c.Mounts), func(m mountFields) bool { return !asking[m.Name] })
		if len(mounts) == 0 {
			continue
		}
		concerned++
		additions, warning := c.launchPatch(fmt.Sprint("/spec/containers/", i), mounts)
		patch = append(patch, additions...)
		if warning != "" {
			warnings = append(warnings, fmt.Sprintf("Stoke, of the container %.63s: %s", c.Name, warning))
		}
	}
	if patch != nil && !hasScratch {
		scratch := corev1.Volume{Name: scratchVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}
		patch = append(patch, addition{"add", "/spec/volumes/-", scratch})
	}
	return patch, warnings
}

// launchPatch takes the container's mounts of the volumes that ask. The first whole one is its model.
func (c *containerFields) launchPatch(at string, mounts []mountFields) (patch []addition, warning string) {
	whole := slices.IndexFunc(mounts, func(m mountFields) bool { return m.SubPath+m.SubPathExpr == "" })
	switch {
	case whole < 0:
		return nil, "it gets no start cache through a subPath; mount the whole volume"
	case len(c.Command) == 0:
		return nil, "it gets no start cache without a command; set that to its image's entrypoint"
	case path.Base(c.Command[0]) == launcherName:
		return nil, ""
	}
	model := path.Join("/", mounts[whole].Path)
	prefix := []string{path.Join(model, launcherName), "run", model, "--literal", "--temp-dir=" + scratchPath, "--key=" + c.Image}
	if ready := cmp.Or(c.urlOf(c.Readiness), c.urlOf(c.Startup)); ready != "" {
		prefix = append(prefix, "--ready="+ready)
	} else {
		warning = "its start cache is saved only if it exits with 0; give a server an HTTP or TCP readinessProbe"
	}
	if slices.ContainsFunc(prefix, func(arg string) bool { return len(arg) > maxLaunchArg }) {
		return nil, fmt.Sprintf("it gets no start cache, since its image, mount or probe has over %d bytes", maxLaunchArg)
	}

	for i, arg := range append(prefix, "--") {
		patch = append(patch, addition{"add", fmt.Sprint(at, "/command/", i), arg})
	}
	if !slices.ContainsFunc(c.Mounts, func(m mountFields) bool { return m.Path == scratchPath }) {
		patch = append(patch, addition{"add", at + "/volumeMounts/-", corev1.VolumeMount{Name: scratchVolume, MountPath: scratchPath}})
	}
	return patch, warning
}

// urlOf gives a probe as --ready takes it, or nothing if it cannot be one. A wrong one would keep the container from starting.
func (c *containerFields) urlOf(probe *probeFields) string {
	if probe == nil {
		return ""
	}
	target := cmp.Or(probe.HTTP, probe.TCP, probe.GRPC)
	if target == nil {
		return ""
	}
	port := target.Port.IntValue()
	for _, named := range c.Ports {
		if target.Port.Type == intstr.String && named.Name == target.Port.StrVal {
			port = named.Number
		}
	}
	address := net.JoinHostPort(target.Host, strconv.Itoa(port))
	text := "tcp://" + address
	if target == probe.HTTP {
		text = strings.ToLower(cmp.Or(target.Scheme, "http")) + "://" + address + "/" + strings.TrimPrefix(target.Path, "/")
	}
	if _, err := url.Parse(text); err != nil || port == 0 {
		return ""
	}
	return text
}
