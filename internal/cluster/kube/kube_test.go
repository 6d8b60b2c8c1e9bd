package kube

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	schedulerv1 "k8s.io/kube-scheduler/config/v1"
	"sigs.k8s.io/yaml"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/cluster/hints"
)

// service gives a real hint service, in which node a has the model m.
func service(t *testing.T) *hints.Service {
	s, mux := hints.New(t.Context()), http.NewServeMux()
	s.Register(mux, func(h http.Handler) http.Handler { return h })
	for node, models := range map[string][]api.Holding{
		"a": {{Model: "m", Revision: strings.Repeat("1", 40), Tier: api.TierDisk, TotalBytes: 1e9, CachedBytes: 1e9}}, "b": {},
	} {
		report, _ := json.Marshal(api.Report{Node: node, Models: models})
		post(mux, "/v1/report", string(report))
	}
	return s
}

func post(h http.Handler, path, body string) string {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)))
	return fmt.Sprint(w.Code, " ", strings.TrimSpace(w.Body.String()))
}

func TestExtender(t *testing.T) {
	const pod, names = `"Pod":{"metadata":{"annotations":{"stoke.dev/models":" /models/m, "}}}`, `"NodeNames":["b","a","z"]`
	const scored = `200 [{"Host":"b","Score":0},{"Host":"a","Score":10},{"Host":"z","Score":0}]`
	const neutral = `200 [{"Host":"b","Score":0},{"Host":"a","Score":0},{"Host":"z","Score":0}]`
	h := Extender(service(t))
	for body, want := range map[string]string{
		pod + "," + names: scored,
		pod + `,"Nodes":{"items":[{"metadata":{"name":"b"}},{"metadata":{"name":"a"}},{"metadata":{"name":"z"}}]}`:  scored,
		`"Pod":{"spec":{"volumes":[{"csi":{"driver":"csi.stoke.dev","volumeAttributes":{"model":"m"}}}]}},` + names: scored,
		`"Pod":{},` + names: neutral,
		pod:                 "200 []",
		names:               `400 {"error":"the request has no Pod`,
	} {
		if got := post(h, "/", "{"+body+"}"); !strings.HasPrefix(got, want) {
			t.Errorf("%s gave %s", body, got)
		}
	}
	if got := post(Extender(hints.New(t.Context())), "/", "{"+pod+","+names+"}"); got != neutral {
		t.Errorf("before any report: %s", got)
	}
}

func TestTheShippedSchedulerConfigCannotBlock(t *testing.T) {
	text, _ := os.ReadFile("../../../deploy/scheduler-config.yaml")
	var config schedulerv1.KubeSchedulerConfiguration
	if err := yaml.UnmarshalStrict(text, &config); err != nil {
		t.Fatal(err)
	}
	e := config.Extenders[0]
	failsOpen := e.Ignorable && e.HTTPTimeout.Duration > 0 && e.HTTPTimeout.Duration <= 250*time.Millisecond
	onlyScores := e.FilterVerb+e.BindVerb+e.PreemptVerb == ""
	hasRoute := strings.HasSuffix(e.URLPrefix+"/"+e.PrioritizeVerb, strings.TrimPrefix(ExtenderRoute, "POST "))
	if !failsOpen || !onlyScores || !hasRoute || !e.NodeCacheCapable {
		t.Errorf("got %+v", e)
	}
}

func TestEveryNameHasALabelOfItsOwn(t *testing.T) {
	long, seen := strings.Repeat("x", 89), map[string]bool{}
	for _, name := range []string{long + "a", long + "b", "org/Model.v1@refs/pr/3", "模型", "模", "ends-", "ends", "-", "a/b", "a-b"} {
		label := labelOf(name)
		if problems := validation.IsQualifiedName(label); len(problems) > 0 || seen[label] {
			t.Errorf("%q gave %q: %v", name, label, problems)
		}
		seen[label] = true
	}
	// People write these into their own manifests.
	if got := labelOf("llama/3.1-8b"); got != "models.stoke.dev/llama-3.1-8b-99b59900a6f5" {
		t.Errorf("got %s", got)
	}
}

func TestLabelChanges(t *testing.T) {
	s, stale := service(t), map[string]string{labelOf("old"): "disk"}
	for _, c := range []struct {
		node    string
		labels  map[string]string
		settled bool
		want    map[string]any
	}{
		{"a", stale, false, map[string]any{labelOf("old"): nil, labelOf("m"): "disk"}},
		{"a", map[string]string{labelOf("m"): "disk"}, true, nil},
		{"silent", stale, false, nil},
		{"silent", stale, true, map[string]any{labelOf("old"): nil}},
	} {
		got := labelChanges(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.node, Labels: c.labels}}, s, map[string]string{}, c.settled)
		if fmt.Sprint(got) != fmt.Sprint(c.want) {
			t.Errorf("%+v gave %v", c, got)
		}
	}
}

func TestTheWebhookAllowsEveryPodAndAddsOnce(t *testing.T) {
	s := service(t)
	got := post(Webhook(s), "/", `{"request":{"uid":"1","operation":"CREATE","object":{"spec":5}}}`)
	if got != `200 {"response":{"uid":"1","allowed":true}}` {
		t.Errorf("got %s", got)
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{Annotation: "m,/models/m/"}}}
	affinity := &corev1.NodeAffinity{}
	for _, change := range affinityPatch(pod, s) {
		if term, ok := change.Value.(corev1.PreferredSchedulingTerm); ok {
			affinity.PreferredDuringSchedulingIgnoredDuringExecution = append(affinity.PreferredDuringSchedulingIgnoredDuringExecution, term)
		}
	}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: affinity}
	if again := affinityPatch(pod, s); len(affinity.PreferredDuringSchedulingIgnoredDuringExecution) != len(tierWeights) || again != nil {
		t.Errorf("got %+v, and then %+v", affinity, again)
	}
}
