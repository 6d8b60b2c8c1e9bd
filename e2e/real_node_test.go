//go:build real

package e2e

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// A realNode is a machine with a control plane, a kubelet, containerd, kube-proxy and CoreDNS.
type realNode struct {
	*machine
	tools string
	files map[string]synth.Content // Each model's one file, w.safetensors.
}

// chartFlags install the chart as for GKE, whose rule for priority classes the node has too.
const chartFlags = `/checkout/deploy/helm/stoke --namespace stoke -f /checkout/deploy/helm/stoke/values-gke.yaml -f /values.yaml`

const nodeValues = `
image: {repository: localhost/stoke, tag: test, pullPolicy: Never}
source: s3://` + s3stub.Bucket + `
daemon:
  config: {s3-endpoint: "http://10.88.0.1:9000"}
  extraEnv:
    - {name: AWS_ACCESS_KEY_ID, value: made-up}
    - {name: AWS_SECRET_ACCESS_KEY, value: made-up}
    - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
hints: {replicas: 1, tolerations: [{operator: Exists}]}
`

// podText takes a pod's name, annotations, image and volumes. Pod Security admits it as restricted.
const podText = `
apiVersion: v1
kind: Pod
metadata: {name: %s, annotations: {%s}}
spec:
  terminationGracePeriodSeconds: 0
  tolerations: [{key: pool, operator: Exists}]
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: server
      image: %s
      imagePullPolicy: Never
      command: [sleep, infinity]
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: weights, mountPath: /models}, {name: client, mountPath: /client}]
  volumes: [{name: client, configMap: {name: client}}, {name: weights, %s}]
`

func startRealNode(t *testing.T) *realNode {
	checkout, _ := filepath.Abs("..")
	tools, images := nodeTools(t), scratch(t)
	controlPlane := filepath.Dir(filepath.Dir(needProgram(t, "kube-apiserver", fromTools)))
	const build = `unshare --mount --net --pid --fork --kill-child --mount-proc bash testdata/machine/image.sh "$@"`
	shell(t, build, checkout, tools+"/debian", images)

	binds := []string{checkout + ":/checkout", images + ":/images", tools + ":" + tools, controlPlane + ":" + controlPlane}
	n := &realNode{machine: makeMachine(t, newOrigin(t), "2G", binds...), tools: tools, files: map[string]synth.Content{}}
	n.path = tools + "/bin:" + controlPlane + "/bin:" + systemPath
	n.showOnFailure(`kubectl get pods -A; kubectl get events -A --field-selector type=Warning | cut -c-300 | tail -20; df /
		for name in daemon keeper hints; do kubectl -n stoke logs --tail 25 -l app.kubernetes.io/component=$name; done
		tail -n 6 /var/log/node/* | cut -c-300`)
	n.start()
	n.await("the images are imported", "for image in /images/*; do ctr --namespace k8s.io images import $image; done")
	n.await("the node is ready", "kubectl wait --for condition=Ready node/machine")
	n.write("/values.yaml", nodeValues)
	for _, namespace := range []string{"ours", "theirs"} {
		n.run(`kubectl create namespace $1; kubectl label namespace $1 pod-security.kubernetes.io/enforce=restricted
			kubectl -n $1 create configmap client --from-file /harness/pod.py --from-file /checkout/python/stoke/_lease.py`, namespace)
		n.await("it has an account", "kubectl -n $1 get serviceaccount default", namespace)
	}
	return n
}

func (n *realNode) start() { n.boot(true, "bash", "/harness/node.sh", n.path, n.tools) }

func (n *realNode) put(model string, size int64) {
	n.files[model] = weightsFile(size, uint64(len(n.files)))
	n.origin.Put(model+"/w.safetensors", n.files[model])
}

// create takes NAMESPACE/NAME, as do the methods below.
func (n *realNode) create(pod, annotations, image, volume string) {
	n.t.Helper()
	namespace, name, _ := strings.Cut(pod, "/")
	n.run(`kubectl -n $1 create -f - <<<"$2"`, namespace, fmt.Sprintf(podText, name, annotations, image, volume))
}

func (n *realNode) createWithVolume(pod, attributes string) {
	n.t.Helper()
	n.create(pod, "", "localhost/pause:test", "csi: {driver: csi.stoke.dev, volumeAttributes: {"+attributes+"}}")
}

const inPod = `kubectl -n ${1%/*} exec ${1#*/} -- sh -c "$2"`

func (n *realNode) expectIn(pod, want, script string) {
	n.t.Helper()
	n.await(pod+" runs", inPod, pod, "true")
	n.expect(want, inPod, pod, script)
}

func (n *realNode) expectReads(pod, model string) {
	n.t.Helper()
	n.expectIn(pod, sumOf(n.files[model], 0), "sha256sum /models/w.safetensors")
}

// expectAttaches takes the name by which the pod asks for the model a.
func (n *realNode) expectAttaches(pod, name string) {
	n.t.Helper()
	n.expectIn(pod, sumOf(n.files["a"], n.files["a"].Size-MiB), "python3 /client/pod.py attach "+name)
}

const (
	inDaemon  = "kubectl -n stoke exec daemonset/stoke-daemon -- "
	rolledOut = "kubectl -n stoke rollout status daemonset/stoke-daemon; kubectl -n stoke rollout status deployment/stoke-hints"
	countPins = `test "$(grep -o '"volume"' /mnt/*/*/stoke/pins.json | wc -l)" = $1`
	hasTerms  = `kubectl -n ours create --dry-run=server -o yaml -f - <<<"$1" | grep models.stoke.dev/`
)

func (n *realNode) awaitWebhook() {
	n.t.Helper()
	n.await("the webhook adds its affinity", hasTerms, fmt.Sprintf(podText, "trial", "stoke.dev/models: a", "none", "emptyDir: {}"))
}

// The steps build on each other, since a node takes long to make.
func TestRealNode(t *testing.T) {
	n := startRealNode(t)
	for _, model := range []string{"a", "b", "secret", "announced"} {
		n.put(model, 4*MiB)
	}
	n.run("helm install stoke --create-namespace " + chartFlags)
	n.await("the chart runs", rolledOut)
	n.awaitWebhook()

	for _, step := range []func(*realNode){
		podsReachOnlyTheirModels, podsShareAStartCache, aLateDriverIsFound, theCacheFillsItsDisk, anUpgradeFailsNoRead, theKubeletRestarts,
		theNodeReboots, theRenderedChartKeepsItsSecrets,
	} {
		step(n)
		if t.Failed() {
			return
		}
	}
}

func podsReachOnlyTheirModels(n *realNode) {
	n.createWithVolume("ours/reader", "model: a")
	n.createWithVolume("ours/attacher", `model: a, attach: "true"`)
	n.createWithVolume("theirs/attacher", `model: a, attach: "true"`)
	n.create("ours/waiting", "stoke.dev/models: announced", "localhost/never-pulled", "emptyDir: {}")

	n.expectReads("ours/reader", "a")
	n.expectIn("ours/reader", "1000 w.safetensors", "echo $(id -u) $(ls -A /models) $(ls /models/../secret /var/lib/stoke 2>/dev/null)")
	n.expectReads("ours/attacher", "a")
	n.expectAttaches("ours/attacher", "/models")
	n.expectAttaches("theirs/attacher", "a")
	for _, name := range []string{"secret", "a/../secret", "/models/../secret", "/var/lib/stoke/models/secret"} {
		n.expectIn("ours/attacher", "403 this socket reaches only a@", "python3 /client/pod.py attach "+name)
	}
	n.expectIn("ours/attacher", "published", "python3 /client/pod.py publish a fp8 ours")
	n.expectIn("ours/attacher", fmt.Sprintf("%x", sha256.Sum256([]byte("ours"))), "python3 /client/pod.py attach a fp8")
	n.expectIn("theirs/attacher", "404", "python3 /client/pod.py attach a fp8")
	if gets, _ := n.origin.Sent("secret/"); gets > 0 {
		n.t.Error("the second model was fetched")
	}

	n.run("kubectl -n ours get pod reader -o jsonpath={.spec.affinity} | grep models.stoke.dev/a-")
	n.await("the node is labelled", "kubectl get node machine --show-labels | grep -E 'models.stoke.dev/a-[0-9a-f]+=memory'")
	n.await("a pod that never started has had its model fetched", inDaemon+`stoke ls announced --json | grep '"tier": *"disk"'`)
	n.expectIn("ours/reader", "200", "python3 /client/pod.py get http://stoke-daemon.stoke.svc:7071/healthz")
}

// enginePod takes a name, which it compiles unless it finds another's. Its image has no Stoke, and its root is read-only.
const enginePod = `
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  terminationGracePeriodSeconds: 5
  tolerations: [{key: pool, operator: Exists}]
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: server
      image: localhost/pause:test
      imagePullPolicy: Never
      command: [sh, -c]
      args:
        - k=$TRITON_CACHE_DIR/kernel; [ -e $k ] || { printf '#!/bin/sh\necho compiled by %%s\n' $HOSTNAME >$k; chmod +x $k; };
          $k; exec python3 -m http.server --bind $POD_IP --directory /models 8000
      env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
      ports: [{name: api, containerPort: 8000}]
      readinessProbe: {httpGet: {port: api, path: /}, periodSeconds: 1}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: weights, mountPath: /models, readOnly: true}]
  volumes: [{name: weights, csi: {driver: csi.stoke.dev, volumeAttributes: {model: b, startCache: "true"}}}]
`

func podsShareAStartCache(n *realNode) {
	start := func(namespace, name string, words ...string) {
		n.run(`kubectl -n $1 create -f - <<<"$2"`, namespace, fmt.Sprintf(enginePod, name))
		for _, word := range words {
			n.await(name+" says "+word, `kubectl -n $1 logs $2 | tee /dev/stderr | grep "$3"`, namespace, name, word)
		}
	}
	start("ours", "first", "start cache: miss", "start cache: saved")
	start("ours", "second", "start cache: hit", "compiled by first", "the engine compiled nothing")
	start("theirs", "third", "start cache: miss", "compiled by third")
	n.expectIn("ours/second", "not a dynamic executable", "ldd /models/.stoke 2>&1 | xargs")
	n.run("kubectl -n ours delete pod first second & kubectl -n theirs delete pod third; wait")
}

func aLateDriverIsFound(n *realNode) {
	n.run(inDaemon + "stoke gpu ls | grep 'no NVIDIA driver'")
	installFakeDriver(n.t, n.file("/home/kubernetes/bin/nvidia/lib64"))
	n.await("the GPU is listed", inDaemon+"stoke gpu ls | grep GPU-a0a0")
	n.expectAttaches("ours/attacher", "a '' cuda:0")
}

// It stays that full for the steps that follow, which is many of the kubelet's looks at it.
func theCacheFillsItsDisk(n *realNode) {
	n.run(`read -r size free < <(df --block-size 1 --output=size,avail / | tail -1); fallocate --length $((free - size * 28 / 100)) /others`)
	for i := range 6 { // Together they are more than is free.
		n.put(fmt.Sprint("filler/", i), 96*MiB)
		n.run(inDaemon+"stoke pull filler/$1", fmt.Sprint(i))
	}
	n.run(`used=$(df --output=pcent / | tr -dc 0-9); echo $used; test $used -ge 74 -a $used -le 81`)
}

func anUpgradeFailsNoRead(n *realNode) {
	n.put("cold", 96*MiB)
	n.origin.SetShape(s3stub.Shape{Total: 500e3})
	n.createWithVolume("ours/slow", "model: cold")
	n.await("the pod runs", inPod, "ours/slow", "true")
	n.expectIn("ours/slow", "", "(sha256sum /models/w.safetensors; echo ended) >/dev/shm/read 2>&1 </dev/null &")
	const daemons = "kubectl -n stoke get pods -o name -l app.kubernetes.io/component=daemon"
	before := n.run(daemons)

	n.run("helm upgrade stoke --set daemon.config.metadata-ttl=30s " + chartFlags)
	n.await("the daemon is replaced", rolledOut+"; test \"$("+daemons+")\" != $1", before)
	n.expectIn("ours/slow", "", "cat /dev/shm/read") // It is still reading.
	n.origin.SetShape(s3stub.Shape{})
	n.await("the read has ended", inPod, "ours/slow", "grep ended /dev/shm/read")
	n.expectIn("ours/slow", sumOf(n.files["cold"], 0), "cat /dev/shm/read")
	n.expectAttaches("ours/attacher", "/models")
}

func theKubeletRestarts(n *realNode) {
	n.run("kill $(cat /run/kubelet.pid)")
	n.createWithVolume("ours/later", "model: b")
	n.expectReads("ours/later", "b")
	n.expectReads("ours/reader", "a")
	n.await("each of the five volumes has a pin", countPins, "5")
}

func theNodeReboots(n *realNode) {
	n.expect("False", `kubectl get node machine -o 'jsonpath={.status.conditions[?(@.type=="DiskPressure")].status}'`)
	n.expect("", `kubectl get events -A | grep -E 'NodeHasDiskPressure|EvictionThresholdMet|Evicted' || true`)

	// Two pods go while the kubelet is down, and it loses its record of one.
	uid := n.run("kubectl -n ours get pod slow -o jsonpath={.metadata.uid}")
	n.run("touch /run/kubelet.down; kill -KILL $(cat /run/kubelet.pid); kubectl -n ours delete pod slow later --force; sync -f /")
	n.halt()
	n.boot(true, "sh", "-ec", `rm -r "/var/lib/kubelet/pods/$0"; exec bash /harness/node.sh "$@"`, uid, n.path, n.tools)

	n.expectReads("ours/reader", "a")
	n.expectAttaches("ours/attacher", "/models")
	n.await("only the three pods that are left have pins", countPins, "3")
	n.run("kubectl -n ours delete pods --all; kubectl -n theirs delete pods --all")
	n.await("no pin is left", `! grep '"volume"' /mnt/*/*/stoke/pins.json`)
	n.await("no volume is left", `! grep kubernetes.io~csi /proc/mounts`)
}

func theRenderedChartKeepsItsSecrets(n *realNode) {
	n.run("helm uninstall stoke --namespace stoke --wait")
	n.await("its pods and its mount have gone", `test -z "$(kubectl -n stoke get pods -o name)"; ! grep fuse.stoke /proc/mounts`)

	const apply = "helm template stoke " + chartFlags + " | kubectl -n stoke apply -f -"
	const secrets = `kubectl -n stoke get secret stoke-secrets -o jsonpath={.data}
		kubectl get mutatingwebhookconfiguration stoke-webhook -o jsonpath={.webhooks[0].clientConfig.caBundle}`
	n.run(apply)
	n.await("the chart runs", rolledOut)
	n.awaitWebhook()
	n.await("the daemon reports, with the token",
		inDaemon+"stoke where a --hints stoke-hints.stoke.svc:7070 --token-file /etc/stoke-token/token | grep machine")
	before := n.run(secrets)
	n.run("kubectl -n stoke delete jobs --all; " + apply + "; kubectl -n stoke wait --for condition=Complete jobs --all --timeout 2m")
	n.expect(before, secrets)
}
