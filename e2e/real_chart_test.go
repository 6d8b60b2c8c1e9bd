//go:build real

package e2e

import (
	"errors"
	"io"
	"os/exec"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

const chart = "../deploy/helm/stoke"

func renderArgs(flags string) []string {
	return append([]string{"template", "stoke", chart, "--set", "source=s3://models"}, strings.Fields(flags)...)
}

// renderPods gives the pods of the chart's daemon sets, by name.
func renderPods(t *testing.T, flags string) map[string]corev1.PodTemplateSpec {
	pods := map[string]corev1.PodTemplateSpec{}
	objects := yaml.NewYAMLToJSONDecoder(strings.NewReader(program(t, "helm", renderArgs(flags)...)))
	for {
		var set appsv1.DaemonSet
		if err := objects.Decode(&set); errors.Is(err, io.EOF) {
			return pods
		} else if set.Kind == "DaemonSet" {
			check(t, err)
			pods[set.Name] = set.Spec.Template
		}
	}
}

func TestRealChartRequestsItsRAMTier(t *testing.T) {
	for flags, want := range map[string]string{
		"":                                       "2304Mi",
		"--set daemon.config.memory-size=1.5GiB": "1792Mi",
		"--set daemon.config.memory-size=16GB":   "15515Mi",
		"--set daemon.config.memory-size=0":      "256Mi",
		"--set-json daemon.config.memory-size=1073741824":                                 "1280Mi",
		"--set daemon.config.memory-size=50%":                                             "256Mi",
		"--set daemon.config.memory-size=31Gi --set daemon.resources.requests.memory=1Gi": "32Gi",
		"--set-json daemon.resources.limits=null":                                         "2304Mi",
		"--set-string daemon.resources.requests.memory=1e9":                               "3002Mi",
		"--set daemon.resources.limits.memory=1Gi":                                        "1Gi",
	} {
		resources := renderPods(t, flags)["stoke-daemon"].Spec.Containers[0].Resources
		if got := resources.Requests.Memory().String(); got != want || resources.Requests.Cpu().IsZero() {
			t.Errorf("%q requests %v; want %s", flags, resources.Requests, want)
		}
	}
}

func TestRealChartKeepsTheKeeperThroughADriverUpgrade(t *testing.T) {
	pods := renderPods(t, "--values "+chart+"/values-gpu-operator.yaml")
	daemon, keeper := pods["stoke-daemon"], pods["stoke-keeper"]
	const leaves = "nvidia.com/gpu.deploy.client"
	if daemon.Spec.NodeSelector[leaves] == "" || keeper.Spec.NodeSelector[leaves] != "" || keeper.Spec.RuntimeClassName != nil {
		t.Errorf("the daemon selects %v, and the keeper %v", daemon.Spec.NodeSelector, keeper.Spec.NodeSelector)
	}
	container := daemon.Spec.Containers[0].Name
	if *daemon.Spec.RuntimeClassName != "nvidia" || daemon.Annotations["nvidia.cdi.k8s.io/container."+container] == "" {
		t.Errorf("the daemon has the annotations %v", daemon.Annotations)
	}
	if got := renderPods(t, "--set daemon.nodeSelector.pool=a")["stoke-keeper"].Spec.NodeSelector; got["pool"] != "a" {
		t.Errorf("by default the keeper selects %v", got)
	}
}

func TestRealChartRendersTheSameTwiceAndRefusesMistakes(t *testing.T) {
	const all = "--set podMonitor.enabled=true --set podMonitor.labels.release=p --set image.pullPolicy=Always"
	first := program(t, "helm", renderArgs(all)...)
	if program(t, "helm", renderArgs(all)...) != first {
		t.Error("two renderings differ")
	}
	for _, want := range []string{"kind: PodMonitor", `"release":"p"`, "stoke.dev/upgrade:", "--webhook-listen=:10250", "min-free: 20%"} {
		if !strings.Contains(first, want) {
			t.Errorf("it lacks %s", want)
		}
	}
	for _, mistake := range []string{"daemon.cachedir=/mnt", "daemon.cacheDir=relative", "hints.replicas=two", "image.digest=abc"} {
		key, _, _ := strings.Cut(mistake[strings.IndexByte(mistake, '.')+1:], "=")
		if out, err := exec.Command("helm", renderArgs("--set "+mistake)...).CombinedOutput(); err == nil || !strings.Contains(string(out), key) {
			t.Errorf("%s gave %v: %.300s", mistake, err, out)
		}
	}
}

func TestRealChartKeepsOffNodesWhereItCannotRun(t *testing.T) {
	pods := renderPods(t, "")
	for _, name := range []string{"stoke-daemon", "stoke-keeper"} {
		if terms := pods[name].Spec.Affinity.String(); !strings.Contains(terms, "windows") || !strings.Contains(terms, "fargate") {
			t.Errorf("%s has the affinity %s", name, terms)
		}
	}
}
