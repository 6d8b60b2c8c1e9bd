#!/bin/bash
# Boots a test machine, as pid 1 of new namespaces: boot.sh DISK MOUNTPOINT HIERARCHIES BINDS INIT...
# HIERARCHIES has the options of each cgroup v1 hierarchy to mount. With none, it gets cgroup v2 alone.
# BINDS are the host's folders to show, read-only, each as FROM:TO.
set -euo pipefail
[ $$ = 1 ] || { echo "This must be pid 1 of namespaces of its own." >&2; exit 1; }
disk=$1 root=$2 hierarchies=$3 binds=$4
shift 4

mount -o loop "$disk" "$root"
cd "$root"
for bind in $binds; do
  mkdir -p ".${bind#*:}"
  mount --bind -o ro "${bind%%:*}" ".${bind#*:}"
done
mount -t tmpfs -o mode=755 tmpfs run

mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty fuse; do cp -a "/dev/$device" dev; done
chmod 666 dev/fuse
ln -s null dev/kmsg
ln -s /proc/self/fd dev/fd
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

# The host's settings are read-only. Those of the network belong to this namespace.
mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
mount --bind -o ro proc/sysrq-trigger proc/sysrq-trigger 2>/dev/null || true # Not every kernel has it.
mount -t sysfs -o ro sysfs sys

# A kubelet sets these unless it finds them set, so it gets plain files.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p run setting.XXXX)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "proc/sys/${setting%=*}"
done

# In a cgroup namespace, a new mount shows only the machine's own groups.
if [ -z "$hierarchies" ]; then
  mount -t cgroup2 cgroup2 sys/fs/cgroup
else
  mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
  for options in $hierarchies; do
    folder=sys/fs/cgroup/${options#name=}
    mkdir "$folder"
    mount -t cgroup -o "${options/#name=/none,name=}" cgroup "$folder"
  done
fi

hostname machine
echo 127.0.0.1 localhost >etc/hosts
ip link set lo up
mkdir -p old
pivot_root . old
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
hash -r
umount --lazy /old
mount --make-rshared / # These are new peer groups, so no mount reaches the host.
touch /run/booted
exec env -i container=stoke-test PATH="$PATH" "$@"
