//go:build real

package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// A cluster is a real control plane with no kubelet.
type cluster struct {
	t                *testing.T
	dir, server, key string
}

func (c *cluster) write(name, text string) string {
	check(c.t, os.WriteFile(c.dir+"/"+name, []byte(text), 0o600))
	return c.dir + "/" + name
}

func (c *cluster) run(program, args string) {
	process, err := child.Start(exec.Command(needProgram(c.t, program, fromTools), strings.Fields(args)...))
	check(c.t, err)
	c.t.Cleanup(func() {
		process.Kill()
		if c.t.Failed() {
			log := process.Log()
			c.t.Logf("%s ended with:\n%s", program, log[max(0, len(log)-1500):])
		}
	})
}

func (c *cluster) kubeconfig(name, token string) string {
	return c.write(name, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": %q, "certificate-authority": %q}}],
		"users": [{"name": "u", "user": {"token": %q}}],
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]}`, c.server, c.key, token))
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return program(c.t, "kubectl", append([]string{"--kubeconfig", c.dir + "/admin", "--cache-dir", c.dir}, args...)...)
}

func startCluster(t *testing.T) *cluster {
	client, peer, port := fmt.Sprint("http://127.0.0.1:", freePort(t)), fmt.Sprint("http://127.0.0.1:", freePort(t)), freePort(t)
	cert, key := selfSigned(t, "127.0.0.1")
	c := &cluster{t, scratch(t), fmt.Sprint("https://127.0.0.1:", port), cert}
	signer, _ := rsa.GenerateKey(rand.Reader, 2048)
	signerPEM := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(signer)})
	accounts := c.write("accounts", string(signerPEM))
	c.run("etcd", fmt.Sprintf(`--data-dir %s/etcd --listen-client-urls %s --advertise-client-urls %[2]s --listen-peer-urls %s
		--initial-advertise-peer-urls %[3]s --initial-cluster default=%[3]s`, c.dir, client, peer))
	// With aggregator routing a Service that has no endpoints is never dialled.
	c.run("kube-apiserver", fmt.Sprintf(`--etcd-servers %s --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port %d
		--endpoint-reconciler-type none --enable-aggregator-routing --tls-cert-file %s --tls-private-key-file %s --token-auth-file %s
		--service-account-key-file %s --service-account-signing-key-file %[6]s --service-account-issuer test --allow-privileged
		--authorization-mode RBAC --service-cluster-ip-range 192.0.2.0/24 --disable-admission-plugins TaintNodesByCondition`,
		client, port, cert, key, c.write("tokens", "made-up,admin,1,system:masters\n"), accounts))
	admin := c.kubeconfig("admin", "made-up")
	eventually(t, "the API server is ready", func() bool {
		return exec.Command("kubectl", "--kubeconfig", admin, "--cache-dir", c.dir, "create", "serviceaccount", "default").Run() == nil
	})
	return c
}

// startScheduler runs the shipped config under a name, with its extender or without.
func (c *cluster) startScheduler(name, extender string) {
	shipped, err := os.ReadFile("../deploy/scheduler-config.yaml")
	check(c.t, err)
	config := strings.Replace(string(shipped), "http://stoke-hints.stoke.svc:7070", extender, 1)
	if extender == "" {
		config, _, _ = strings.Cut(config, "extenders:")
	}
	config += fmt.Sprintf("clientConnection: {kubeconfig: %s/admin}\n"+
		"leaderElection: {leaderElect: false}\nprofiles: [{schedulerName: %s}]\n", c.dir, name)
	c.run("kube-scheduler", "--secure-port 0 --config "+c.write(name, config))
}

// schedule creates a pod, and gives its node and its affinity.
func (c *cluster) schedule(scheduler, model, node string) (boundTo, affinity string) {
	c.t.Helper()
	pod := strings.TrimSpace(c.kubectl("create", "-o", "name", "-f", c.write("pod", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod",
		"metadata": {"generateName": "p-", "annotations": {"stoke.dev/models": %q}},
		"spec": {"schedulerName": %q, "nodeName": %q, "containers": [{"name": "c", "image": "none"}]}}`, model, scheduler, node))))
	eventually(c.t, "the pod is bound", func() bool {
		boundTo, affinity, _ = strings.Cut(c.kubectl("get", pod, "-o", "jsonpath={.spec.nodeName} {.spec.affinity}"), " ")
		return boundTo != ""
	})
	return boundTo, affinity
}

func TestRealKubernetes(t *testing.T) {
	c, origin := startCluster(t), newOrigin(t)
	for _, name := range []string{"a", "b", "c"} {
		origin.Put("on/"+name+"/w", synth.Noise(8*MiB, 1))
		c.kubectl("create", "-f",
			c.write("node", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": %q, "labels": {"theirs": "kept"}},
			"status": {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "100"}}}`, name)))
	}
	origin.Put("cold/w", synth.Noise(MiB, 1))
	helm := func(args string) {
		program(t, "helm", strings.Fields(args+" --set source=s3://models --kubeconfig "+c.dir+"/admin")...)
	}
	t.Setenv("HOME", c.dir)
	helm("lint --strict ../deploy/helm/stoke")
	shell(t, `git -C .. archive "$(tail -1 "$2")" deploy/helm | tar -x -C "$1"`, c.dir, releaseList)
	helm("install stoke " + c.dir + "/deploy/helm/stoke --namespace stoke --create-namespace")
	secrets := func() string {
		return c.kubectl("-n", "stoke", "get", "secret", "stoke-token", "stoke-webhook", "-o", "jsonpath={.items[*].data}")
	}
	before := secrets()
	helm("upgrade stoke ../deploy/helm/stoke --namespace stoke --reuse-values")
	for _, cloud := range []string{"eks", "gke", "gpu-operator"} {
		helm("upgrade stoke ../deploy/helm/stoke --namespace stoke --values ../deploy/helm/stoke/values-" + cloud + ".yaml")
	}
	helm("upgrade stoke ../deploy/helm/stoke --namespace stoke --set daemon.config.cache-size=1GiB --set daemon.tokensSecret=tokens")
	if secrets() != before {
		t.Error("an upgrade changed the secrets")
	}
	for _, workload := range []string{"daemonset/stoke-daemon", "daemonset/stoke-keeper", "deployment/stoke-hints"} {
		var args []string
		check(t, json.Unmarshal([]byte(c.kubectl("-n", "stoke", "get", workload, "-o", "jsonpath={.spec.template.spec.containers[0].args}")),
			&args))
		program(t, stoke, append(args, "--help")...) // It knows every flag.
	}

	got := c.kubectl("-n", "stoke", "get", "daemonsets", "-o", "jsonpath={.items[*].spec.updateStrategy.type}")
	if got != "RollingUpdate OnDelete" {
		t.Errorf("the daemon and the keeper are updated by %s", got)
	}
	helm("lint --strict ../deploy/helm/stoke --set keeper.enabled=false --set daemon.cacheDisks={/mnt/a,/mnt/b}")

	// The service has only the chart's permissions.
	account := c.kubeconfig("hints", strings.TrimSpace(c.kubectl("-n", "stoke", "create", "token", "stoke-hints")))
	cert, key := selfSigned(t, "127.0.0.1")
	webhook := fmt.Sprint("127.0.0.1:", freePort(t))
	hints := startHints(t, "--kubeconfig", account, "--webhook-listen", webhook, "--webhook-cert", cert, "--webhook-key", key)
	nodes := hints.join(origin, "a b c")
	labels := func(node string) string { return c.kubectl("get", "node", node, "-o", "jsonpath={.metadata.labels}") }
	for i, name := range []string{"a", "b", "c"} {
		nodes[i].run("pull", "on/"+name)
		eventually(t, name+" is labelled", func() bool { return strings.Contains(labels(name), "models.stoke.dev/on-"+name) })
	}
	c.startScheduler("extended", hints.url)
	c.startScheduler("stock", "")
	landsByModel := func(scheduler string, byLabels bool) {
		t.Helper()
		for _, name := range strings.Fields("c c c b b a") { // A blind scheduler would spread them.
			if node, affinity := c.schedule(scheduler, "on/"+name, ""); node != name || (affinity != "") != byLabels {
				t.Errorf("%s put on/%s on %s, with the affinity %q", scheduler, name, node, affinity)
			}
		}
	}
	landsByModel("extended", false) // The chart's webhook has no pod behind it, and fails open.

	authority, _ := os.ReadFile(cert)
	c.kubectl("patch", "mutatingwebhookconfiguration", "stoke-webhook", "--type", "json", "-p", fmt.Sprintf(
		`[{"op": "replace", "path": "/webhooks/0/clientConfig", "value": {"url": "https://%s/v1/webhook/pods", "caBundle": %q}}]`,
		webhook, base64.StdEncoding.EncodeToString(authority)))
	eventually(t, "the webhook is called", func() bool { _, affinity := c.schedule("stock", "on/a", "a"); return affinity != "" })
	landsByModel("stock", true)

	c.schedule("stock", "cold", "b")
	nodes[1].awaitDisk("cold")
	eventually(t, "the label comes", func() bool { return strings.Contains(labels("b"), "/cold-") })
	nodes[1].run("evict", "cold")
	eventually(t, "the label goes", func() bool { return !strings.Contains(labels("b"), "/cold-") })
	if got := labels("b"); !strings.Contains(got, "theirs") || !strings.Contains(got, "/on-b-") {
		t.Errorf("b has the labels %s", got)
	}

	// A pod that takes a GPU has idle models give way.
	nodes[2].stop()
	nodes[2].env = append(nodes[2].env, fakeCUDA(t))
	origin.Put("on/c/w.safetensors", weightsFile(MiB, 1))
	nodes[2].start().run("gpu", "load", "on/c")
	c.kubectl("create", "-f", c.write("pod", `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trainer"},
		"spec": {"nodeName": "c", "containers": [{"name": "c", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}`))
	nodes[2].awaitResidents("on/c cpu 0")

	pause(t, hints.process)
	c.schedule("extended", "on/a", "")
	hints.process.Kill()
	c.schedule("extended", "on/a", "")
	c.schedule("stock", "on/a", "")
}

func TestRealCSISanity(t *testing.T) {
	k := newKubelet(t, newOrigin(t))
	// What is skipped first makes a volume through a controller.
	out := program(t, "csi-sanity", "--csi.endpoint", k.csiSocket, "--csi.mountdir", k.pods+"/m", "--csi.stagingdir", k.pods+"/s",
		"--ginkgo.no-color", "--ginkgo.focus", "Identity Service|Node Service",
		"--ginkgo.skip", "should remove target path|Node Service should work|Node Service should be idempotent")
	var passed int
	_, summary, _ := strings.Cut(out, "SUCCESS! --")
	_, _ = fmt.Sscan(summary, &passed)
	if passed < 10 {
		t.Errorf("too few specs ran:\n%s", out)
	}
}
