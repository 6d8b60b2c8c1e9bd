# GKE Standard, with node pools made with --ephemeral-storage-local-ssd. Without that flag
# this folder is on the boot disk. Autopilot allows no privileged pod.
daemon:
  cacheDir: /mnt/stateful_partition/kube-ephemeral-ssd/stoke
  driverDir: /home/kubernetes/bin/nvidia # GKE gives the driver only to pods that take a GPU.
