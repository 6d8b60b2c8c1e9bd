# No image is published. Build deploy/Dockerfile, and push it where your nodes can pull it.
image:
  repository: stoke
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: s3://bucket/prefix or hf://, or a map of folder names to such URLs.
source: ""

# A Secret with the key "token". Empty makes one, which `helm upgrade` keeps.
tokenSecret: ""

daemon:
  config: {} # More keys of `stoke serve`, such as cache-size, models or tenants.
  cacheDir: /var/cache/stoke # On the host; put it on local NVMe.
  cacheDisks: [] # A folder on each of the host's disks, to keep the weights there instead.
  hostDir: /var/lib/stoke # The mount is the folder "models" in it.
  kubeletDir: /var/lib/kubelet
  # A Secret of AWS_ACCESS_KEY_ID, HF_TOKEN and the like. For a role, annotate the service account.
  envSecret: ""
  # A Secret whose keys appear in /etc/stoke-tokens, for reader-token-file and tenants' token-files.
  tokensSecret: ""
  serviceAccountAnnotations: {}
  runtimeClassName: "" # "nvidia", where that is not the default runtime.
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  # No memory limit: the page cache of what the daemon fetches counts against it.
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# It holds the mount, so that the daemon can restart under running pods.
keeper:
  enabled: true
  daemonTimeout: 10m # How long readers wait for a daemon. It must cover the pull of a new image.
  resources:
    requests: {cpu: 100m, memory: 128Mi}

csi:
  enabled: true

hints:
  replicas: 2
  labels: true # Label nodes by cached model. Not needed with the scheduler extender.
  webhook: true # Add the matching node affinity to pods.
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
