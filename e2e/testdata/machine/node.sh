#!/bin/bash
# The init of a machine that is a whole Kubernetes cluster of one node: node.sh TOOLS_PATH NODE_TOOLS
# Its state is on its disk, so a second boot is a reboot.
set -euo pipefail
export PATH=$1:$PATH HOME=/root KUBECONFIG=/harness/kubeconfig.yaml
mkdir -p /var/log/node /etc/cni/net.d /opt/cni
ln -sfn "$2/lib/cni" /opt/cni/bin
cp /harness/pods.conflist /etc/cni/net.d

await() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }
start() { "$@" >>"/var/log/node/$1.log" 2>&1 & }

# With cgroup v2, a group that has processes cannot give controllers to its children.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir /sys/fs/cgroup/init
  echo 1 >/sys/fs/cgroup/init/cgroup.procs
fi

# There is no other interface, so nothing leaves the machine.
ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add 10.88.0.1/24 dev cni0
ip link set cni0 up
ip route add 10.96.0.0/24 dev cni0

start containerd --config /harness/containerd.toml
start etcd --data-dir /var/lib/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
[ -e /etc/accounts.key ] || openssl genrsa -out /etc/accounts.key 2048
echo made-up,admin,1,system:masters >/etc/tokens.csv
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir /etc/certificates --advertise-address 10.88.0.1 \
  --token-auth-file /etc/tokens.csv --authorization-mode RBAC --allow-privileged --service-cluster-ip-range 10.96.0.0/24 \
  --service-account-key-file /etc/accounts.key --service-account-signing-key-file /etc/accounts.key \
  --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types InternalIP \
  --admission-control-config-file /harness/admission.yaml
await kubectl get --raw /readyz
start kube-controller-manager --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0 \
  --root-ca-file /etc/certificates/apiserver.crt --service-account-private-key-file /etc/accounts.key
start kube-scheduler --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0
start coredns -conf /harness/Corefile
# The zeros keep it from the host's conntrack settings.
start kube-proxy --kubeconfig $KUBECONFIG --proxy-mode nftables --cluster-cidr 10.88.0.0/24 --conntrack-max-per-core 0 \
  --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj "$(cat /proc/self/oom_score_adj)"

# The test ends the kubelet by this id, and keeps it down with that file.
while true; do
  await test ! -e /run/kubelet.down
  start kubelet --config /harness/kubelet.yaml --kubeconfig $KUBECONFIG --node-ip 10.88.0.1 \
    --oom-score-adj "$(cat /proc/self/oom_score_adj)" -v 2
  echo $! >/run/kubelet.pid
  wait $! || sleep 0.2
done
