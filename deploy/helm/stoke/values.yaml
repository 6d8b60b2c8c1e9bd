# No image is published. Build deploy/Dockerfile, and push it where your nodes can pull it.
image:
  repository: stoke
  tag: dev # Give each build its own: a node keeps the image that it has for a tag.
  digest: "" # Like sha256:..., in place of the tag.
  pullPolicy: IfNotPresent # With Always, each `helm upgrade` rolls the daemons.
  pullSecrets: []

# Required: s3://bucket/prefix, gs://, az:// or hf://, or a map of folder names to such URLs.
source: ""

# A Secret with the key "token". Empty makes one, which upgrades keep.
tokenSecret: ""

# GKE makes no pod of a system priority class outside kube-system without this ResourceQuota.
priorityQuota: true

daemon:
  # Keys of `stoke serve`, such as cache-size, gpus, models or tenants.
  config:
    min-free: 20% # The kubelet evicts pods under 10% or 15%.
    memory-size: 2GiB # The RAM tier. It is added to the memory request.
  cacheDir: /var/cache/stoke # On the host; put it on local NVMe.
  cacheDisks: [] # A folder on each of the host's disks, to keep the weights there instead.
  hostDir: /var/lib/stoke # The mount is the folder "models" in it.
  kubeletDir: /var/lib/kubelet
  # The host's folder with NVIDIA's lib64, where no runtime adds the driver to pods.
  driverDir: ""
  runtimeClassName: "" # "nvidia", where that is not the default runtime.
  # A Secret of AWS_ACCESS_KEY_ID, HF_TOKEN and the like. For a role, annotate the service account.
  envSecret: ""
  # A Secret whose keys appear in /etc/stoke-tokens, for reader-token-file and tenants' token-files.
  tokensSecret: ""
  serviceAccountAnnotations: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations:
    - operator: Exists # On a node with no daemon, a pod with a volume never starts.
  # No memory limit: the page cache of what the daemon fetches counts against it.
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# It holds the mount, so that the daemon can restart under running pods.
keeper:
  enabled: true
  daemonTimeout: 10m # How long readers wait for a daemon. It must cover the pull of a new image.
  podAnnotations: {}
  # Null is the daemon's. Give the keeper its own if the daemon's label can go while pods run.
  nodeSelector: null
  tolerations: null
  resources:
    requests: {cpu: 100m, memory: 128Mi}

csi:
  enabled: true

hints:
  replicas: 2
  labels: true # Label nodes by cached model. Not needed with the scheduler extender.
  webhook: true # Add the matching node affinity to pods.
  webhookPort: 10250 # A private GKE cluster's API server reaches only this and 443.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

# For prometheus-operator, which ignores the pods' annotations.
podMonitor:
  enabled: false
  labels: {} # Those that your Prometheus selects by.
  interval: 30s
