# EKS, with the accelerated AL2023 AMI. Its default runtime gives the daemon the driver.
# Have the nodes join their instance disks: localStorage.strategy RAID0 in the NodeConfig,
# or instanceStorePolicy RAID0 with Karpenter. Otherwise this folder is on the root disk.
daemon:
  cacheDir: /mnt/k8s-disks/0/stoke
  # serviceAccountAnnotations: {eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/stoke}
