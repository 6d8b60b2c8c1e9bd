package kube

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// givingWay records the orders to give way.
type givingWay struct {
	Hints
	order string
}

func (g *givingWay) GiveWay(node, namespace string, keep []string) error {
	g.order = fmt.Sprint(node, " ", namespace, " ", keep)
	return nil
}

func TestIdleModelsStayOnlyForAPodThatAttaches(t *testing.T) {
	const (
		gpu      = `containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]`
		reads    = `{csi: {driver: csi.stoke.dev, volumeAttributes: {model: read}}}`
		attaches = `{csi: {driver: csi.stoke.dev, volumeAttributes: {model: m, attach: "true"}}}`
	)
	for _, c := range []struct{ annotations, spec, want string }{
		{"", "volumes: [" + attaches + "]", ""},
		{"", "containers: [{resources: {limits: {nvidia.com/gpu: 0}}}]", ""},
		{"", gpu, "a ours []"},
		{"stoke.dev/models: m", gpu, "a ours []"},
		{`stoke.dev/models: m, stoke.dev/attach: "true"`, gpu, "a ours [m]"},
		{"", gpu + ", volumes: [" + reads + ", " + attaches + "]", "a ours [m]"},
		{"", "initContainers: [{resources: {limits: {nvidia.com/mig-1g.10gb: 1}}}]", "a ours []"},
		{"", "resourceClaims: [{name: gpu}], volumes: [" + reads + "]", "a ours []"},
	} {
		var pod corev1.Pod
		text := fmt.Sprintf("{metadata: {namespace: ours, annotations: {%s}}, spec: {nodeName: a, %s}}", c.annotations, c.spec)
		if err := yaml.UnmarshalStrict([]byte(text), &pod); err != nil {
			t.Fatal(err)
		}
		slim, _ := slimPod(&pod)
		slim, _ = slimPod(slim) // An informer may do it twice.
		hints := &givingWay{Hints: service(t)}
		if !orderFor(slim.(*arrival), hints) || hints.order != c.want {
			t.Errorf("%s gave %q; want %q", text, hints.order, c.want)
		}
	}
}

func TestTheWebhookLeavesAPodsOwnPreferencesAlone(t *testing.T) {
	const (
		zone      = `{matchExpressions: [{key: zone, operator: Exists}]}`
		required  = `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [%s]}}}`
		preferred = `affinity: {%s: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, %s}]}}`
		added     = `"patchType":"JSONPatch"`
		nothing   = `"allowed":true}}`
	)
	apart := fmt.Sprintf(preferred, "podAntiAffinity", "podAffinityTerm: {topologyKey: zone}")
	for _, c := range []struct{ wish, spec, want string }{
		{"", fmt.Sprintf(required, zone), added},
		{"", "topologySpreadConstraints: [{whenUnsatisfiable: DoNotSchedule}]", added},
		{"", "affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone}]}}", added},
		{"", fmt.Sprintf(preferred, "nodeAffinity", "preference: {matchExpressions: [{key: models.stoke.dev/x, operator: Exists}]}"), added},
		{"", fmt.Sprintf(required, zone+", "+zone), "its own choice of required nodes"},
		{"", fmt.Sprintf(preferred, "nodeAffinity", "preference: "+zone), "its own preferred nodes"},
		{"", fmt.Sprintf(preferred, "podAffinity", "podAffinityTerm: {topologyKey: zone}"), "its own preferred pod affinity"},
		{"", apart, "its own preferred pod affinity"},
		{"", "topologySpreadConstraints: [{whenUnsatisfiable: ScheduleAnyway}]", "its own soft topology spread"},
		{"Always", apart, added},
		{"never", apart, nothing},
		{"never", "", nothing},
		{"maybe", "", "write always or never"},
	} {
		pod := fmt.Sprintf("{metadata: {annotations: {stoke.dev/models: m, stoke.dev/affinity: %q}}, spec: {%s}}", c.wish, c.spec)
		review, err := yaml.YAMLToJSON([]byte("request: {uid: u, operation: CREATE, object: " + pod + "}"))
		if err != nil {
			t.Fatal(err)
		}
		got := post(Webhook(service(t)), "/", string(review))
		if !strings.Contains(got, c.want) || strings.Contains(got, added) != (c.want == added) || !strings.Contains(got, `"allowed":true`) {
			t.Errorf("%s gave %s; want %s", pod, got, c.want)
		}
	}
}
