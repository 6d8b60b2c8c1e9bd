#!/bin/bash
# Builds deploy/Dockerfile with no network, in namespaces of its own: image.sh CHECKOUT DEBIAN OUT
# It leaves stoke.tar and pause.tar in OUT. No base can be pulled, so they are made here: Debian's
# from the machines' root filesystem, and Go's from this host's compilers and caches.
set -euo pipefail
[ $$ = 1 ] || { echo "This must be pid 1 of namespaces of its own." >&2; exit 1; }
checkout=$1 debian=$2 out=$3
for folder in /run /var/lib /var/cache; do mount -t tmpfs tmpfs $folder; done # Where buildah keeps everything.
export TMPDIR=/run STORAGE_DRIVER=overlay BUILDAH_ISOLATION=chroot
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/run/policy.json
CONTAINERS_HELPER_BINARY_DIR=$(dirname "$(command -v buildah)")/../lib/podman # It looks for netavark, even with no network.
export CONTAINERS_HELPER_BINARY_DIR
policy=(--signature-policy /run/policy.json)

base=$(buildah from "${policy[@]}" scratch)
tar -C "$debian" -c --exclude='containerd*' --exclude=ctr --exclude=runc . | tar -C "$(buildah mount "$base")" -x
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --cmd 'sleep infinity' "$base"
buildah commit "${policy[@]}" --quiet --rm "$base" docker.io/library/debian:bookworm-slim

base=$(buildah from "${policy[@]}" scratch)
root=$(buildah mount "$base")
mkdir "$root/tmp"
ln -s host/usr "$root/usr"
for folder in bin lib lib64; do ln -s usr/$folder "$root/$folder"; done
buildah config --env PATH=/host/go/bin:/usr/bin --env GOCACHE=/host/cache --env GOMODCACHE=/host/modules --env GOPROXY=off "$base"
buildah commit "${policy[@]}" --quiet --rm "$base" docker.io/library/golang:1.26-bookworm

cd "$checkout"
buildah build "${policy[@]}" --pull=never --network host --file deploy/Dockerfile --build-arg VERSION=test --tag localhost/stoke:test \
  --ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu | sed s/unlimited/-1/)" \
  --volume /usr:/host/usr:ro --volume "$(go env GOROOT):/host/go:ro" \
  --volume "$(go env GOCACHE):/host/cache" --volume "$(go env GOMODCACHE):/host/modules" .
buildah push "${policy[@]}" --quiet localhost/stoke:test "docker-archive:$out/stoke.tar:localhost/stoke:test"
buildah push "${policy[@]}" --quiet debian:bookworm-slim "docker-archive:$out/pause.tar:localhost/pause:test"
