# Each key is a flag of `stoke serve --help`. Put credentials, such as AWS_ACCESS_KEY_ID
# or HF_TOKEN, in /etc/stoke/stoke.env. Then: systemctl enable --now stoke

source: hf://
# source: s3://my-bucket/models
# cache-dir: /mnt/nvme/stoke
# cache-disk: [/mnt/nvme0/stoke, /mnt/nvme1/stoke]
# listen: 127.0.0.1:7071

# Its members may run `stoke` and attach. The package makes it.
socket-group: stoke

# Kept mirrored and pinned. After a change: systemctl reload stoke
models: []
