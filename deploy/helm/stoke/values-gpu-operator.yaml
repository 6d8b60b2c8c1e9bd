# NVIDIA's GPU Operator. Stoke then runs only on the nodes that have a GPU.
daemon:
  # With the operator's NRI plugin there is no such class: set this to "". The annotation does its work.
  runtimeClassName: nvidia
  podAnnotations: {nvidia.cdi.k8s.io/container.stoke: management.nvidia.com/gpu=all}
  # The operator takes this label away for a driver upgrade or a MIG change, which restarts the
  # daemon with the new driver. Before its version 26.7, use the keeper's label.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}

keeper:
  nodeSelector: {nvidia.com/gpu.present: "true"} # This one stays, and the mount with it.
  daemonTimeout: 30m
