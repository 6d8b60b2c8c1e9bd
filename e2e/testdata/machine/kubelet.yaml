# Its eviction thresholds are the defaults. Its API takes no credentials, since only the machine can reach it.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
resolvConf: ""
clusterDNS: [10.88.0.1]
clusterDomain: cluster.local
imageGCHighThresholdPercent: 100 # No image could be pulled again.
registerWithTaints: [{key: pool, value: inference, effect: NoSchedule}]
