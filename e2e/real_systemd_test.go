//go:build real

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func sumOf(c synth.Content, off int64) string {
	hash := sha256.New()
	_, _ = io.Copy(hash, io.NewSectionReader(c, off, c.Size-off)) // Neither fails.
	return fmt.Sprintf("%x", hash.Sum(nil))
}

const unitConfig = "source: s3://" + s3stub.Bucket + "\ns3-endpoint: http://127.0.0.1:9000\nsocket: /run/elsewhere/stoke.sock\n"

// bootSystemd installs the .deb on a machine whose systemd has no other unit, but for empty targets.
func bootSystemd(t *testing.T, origin *s3stub.Server) *machine {
	dist, _ := filepath.Abs("../dist")
	if found, _ := filepath.Glob(dist + "/*.deb"); len(found) == 0 {
		lacks(t, "this test needs `make dist`")
	}
	m := makeMachine(t, origin, "1G", dist+":/dist")
	const init = `rm -rf /lib/systemd/system /lib/systemd/system-generators /etc/systemd/system; mkdir /lib/systemd/system /etc/systemd/system
		for name in sysinit basic multi-user; do echo '[Unit]' >/lib/systemd/system/$name.target; done
		exec setpriv --bounding-set -sys_time,-sys_module,-sys_rawio /lib/systemd/systemd --unit multi-user.target --log-target console`
	m.boot(false, "sh", "-ec", init)
	m.showOnFailure("systemctl status stoke stoke-keeper; tail -n 30 /var/log/stoke*.log")
	m.await("systemd runs", "systemctl is-system-running")
	for _, unit := range []string{"stoke", "stoke-keeper"} { // There is no journal.
		m.write("/etc/systemd/system/"+unit+".service.d/log.conf", "[Service]\nStandardOutput=append:/var/log/"+unit+".log\n")
	}
	m.run("dpkg -i /dist/*.deb; sed -i '/^source:/d; /^models:/d' /etc/stoke/stoke.yaml; echo \"$1\" >>/etc/stoke/stoke.yaml", unitConfig)
	return m
}

func TestRealSystemd(t *testing.T) {
	origin, small, large := newOrigin(t), synth.Noise(MiB, 1), synth.Noise(64*MiB, 2)
	origin.Put("small/w", small)
	origin.Put("large/w", large)
	origin.Put("listed/w", small)
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return !strings.Contains(r.Header.Get("Authorization"), "=right/") && refuseAll(403, "InvalidAccessKeyId")(w, r, next)
	})
	m := bootSystemd(t, origin)
	m.write("/etc/stoke/stoke.env", "AWS_EC2_METADATA_DISABLED=true\n")
	setKey := func(key string) { // The daemon finds it only if it has a HOME.
		m.write("/root/.aws/credentials", "[default]\naws_access_key_id = "+key+"\naws_secret_access_key = made-up\n")
	}
	const stokeAs = `user=$1; shift; setpriv --reuid "$user" --regid "$user" --init-groups stoke "$@" --socket /run/elsewhere/stoke.sock`

	t.Log("a start returns when the mount answers, also over the folders that a container has made")
	setKey("right")
	m.run("mkdir -p /models/small/x")
	m.expect(sumOf(small, 0), "systemctl enable --quiet --now stoke; sha256sum /models/small/w")
	m.run("useradd --groups stoke member; useradd stranger")
	m.run(stokeAs, "member", "ls")
	if out, err := m.try(stokeAs, "stranger", "ls"); err == nil {
		t.Errorf("a user outside the group got %s", out)
	}
	m.expect("stoke-keeper.service", `perl -e 'do "/etc/needrestart/conf.d/stoke.conf";
		for $unit ("stoke.service", "stoke-keeper.service") {
			print $unit if grep { $unit =~ $_ && !$nrconf{override_rc}{$_} } keys %{$nrconf{override_rc}} }'`)

	t.Log("a reload")
	m.run("echo 'models: [listed]' >>/etc/stoke/stoke.yaml; systemctl reload stoke")
	m.await("the listed model is pinned", `stoke ls listed --json --socket /run/elsewhere/stoke.sock | grep '"pinned": *true'`)
	m.run("echo 'modles: []' >>/etc/stoke/stoke.yaml; systemctl reload stoke")
	m.await("the failed reload shows", "systemctl show --property StatusText stoke | grep 'reload failed'")
	m.run("sed -i '$d' /etc/stoke/stoke.yaml")

	t.Log("a crash, and then an upgrade, under a reader")
	keeper := m.run("systemctl show --property MainPID stoke-keeper")
	origin.SetShape(s3stub.Shape{Total: 2e6})
	m.run("(sha256sum /models/large/w >/run/sum 2>&1; touch /run/read) </dev/null >/dev/null 2>&1 &")
	eventually(t, "the reader has begun", func() bool { gets, _ := origin.Sent("large/"); return gets > 0 })
	m.run("systemctl kill --signal KILL stoke")
	m.await("the daemon is back", "systemctl show --property NRestarts stoke | grep =1; systemctl is-active stoke")
	restarted := m.run("systemctl show --property MainPID stoke")
	if m.run("dpkg -i /dist/*.deb >/dev/null; test ! -e /run/read; systemctl show --property MainPID stoke") == restarted {
		t.Error("the upgrade did not restart the daemon")
	}
	origin.SetShape(s3stub.Shape{})
	m.await("the reader has ended", "test -e /run/read")
	m.expect(sumOf(large, 0), "cat /run/sum")
	m.expect(keeper, "systemctl show --property MainPID stoke-keeper")

	t.Log("a wrong key")
	setKey("wrong")
	if out, err := m.try("systemctl stop stoke; rm /var/cache/stoke/catalog.db; systemctl start stoke"); err == nil {
		t.Errorf("the start succeeded: %s", out)
	}
	m.await("the pause has grown to 7 s", "grep -qszx '[7]' /proc/[0-9]*/cmdline")
	m.expect("3", "grep -c AWS_ACCESS_KEY_ID /var/log/stoke.log")
	setKey("right")
	m.expect("1", "systemctl restart stoke; cat /run/stoke.pause") // It had no pause.

	t.Log("a cache disk that is mounted late")
	m.write("/etc/fstab", "tmpfs /mnt/nvme tmpfs nofail 0 0\n")
	m.run("echo 'cache-dir: /mnt/nvme/stoke' >>/etc/stoke/stoke.yaml; mkdir /mnt/nvme; systemctl restart --no-block stoke")
	m.await("the daemon waits", "grep 'waiting for a disk' /var/log/stoke.log")
	m.expect("", "ls /mnt/nvme; mount /mnt/nvme")
	m.await("the cache is on that disk", "systemctl is-active stoke; test -e /mnt/nvme/stoke/FORMAT")

	m.expect("", "dpkg --remove stoke >/dev/null 2>&1; grep fuse.stoke /proc/mounts || true")
}
