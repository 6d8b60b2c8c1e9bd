package kube

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// admit gives a pod as the API server would have it after the webhook.
func admit(t *testing.T, pod []byte) (after []byte, warnings []string) {
	t.Helper()
	body := post(Webhook(service(t)), "/", `{"request":{"uid":"1","operation":"CREATE","object":`+string(pod)+`}}`)
	var review admissionv1.AdmissionReview
	if err := json.Unmarshal([]byte(strings.TrimPrefix(body, "200 ")), &review); err != nil || !review.Response.Allowed {
		t.Fatalf("got %s", body)
	}
	if review.Response.Patch == nil {
		return pod, review.Response.Warnings
	}
	patch, err := jsonpatch.DecodePatch(review.Response.Patch)
	if err == nil {
		after, err = patch.Apply(pod)
	}
	if err != nil {
		t.Fatal(err)
	}
	return after, review.Response.Warnings
}

func TestAVolumesAttributePutsStokeRunInFront(t *testing.T) {
	const (
		mounted = "volumeMounts: [{name: w, mountPath: /m/}], "
		server  = mounted + "command: [vllm, serve], "
		prefix  = "/m/.stoke run /m --literal --temp-dir=/var/tmp/stoke --key=engine:1 "
	)
	for _, c := range []struct{ attribute, container, command, warning string }{
		{"true", server + "readinessProbe: {httpGet: {port: 80, path: /health}}", prefix + "--ready=http://:80/health -- vllm serve", ""},
		{
			"true", server + "ports: [{name: api, containerPort: 443}], startupProbe: {httpGet: {port: api, scheme: HTTPS}}",
			prefix + "--ready=https://:443/ -- vllm serve", "",
		},
		{"true", server + "readinessProbe: {grpc: {port: 9}}", prefix + "--ready=tcp://:9 -- vllm serve", ""},
		{"true", server + "readinessProbe: {httpGet: {port: 80, path: '/%zz'}}", prefix + "-- vllm serve", "readinessProbe"},
		{"true", server + "readinessProbe: {exec: {command: [x]}}", prefix + "-- vllm serve", "readinessProbe"},
		{"true", mounted + "args: [serve]", "", "entrypoint"},
		{"true", "volumeMounts: [{name: w, mountPath: /m, subPath: a}], command: [vllm]", "vllm", "subPath"},
		{"true", "command: [vllm]", "vllm", ""},
		{"false", server, "vllm serve", ""},
	} {
		text, err := yaml.YAMLToJSON(fmt.Appendf(nil, `spec: {containers: [{name: other}, {name: c, image: "engine:1", %s}],
  volumes: [{name: w, csi: {driver: csi.stoke.dev, volumeAttributes: {model: m, startCache: %q}}}]}`, c.container, c.attribute))
		if err != nil {
			t.Fatal(err)
		}
		once, warnings := admit(t, text)
		twice, _ := admit(t, once)
		var pod corev1.Pod
		if err := json.Unmarshal(twice, &pod); err != nil {
			t.Fatal(err)
		}
		got := pod.Spec.Containers[1]
		isWrapped := strings.HasPrefix(c.command, prefix)
		hasVolume := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil })
		hasMount := slices.ContainsFunc(got.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == scratchPath })
		isWarned := (c.warning == "") == (len(warnings) == 0) && strings.Contains(fmt.Sprint(warnings), c.warning)
		if strings.Join(got.Command, " ") != c.command || hasVolume != isWrapped || hasMount != isWrapped || !isWarned {
			t.Errorf("%s gave %s, and %q", c.container, twice, warnings)
		}
	}
}
