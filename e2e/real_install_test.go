//go:build real

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestRealInstalls(t *testing.T) {
	dist, _ := filepath.Abs("../dist")
	if _, err := os.Stat(dist + "/SHA256SUMS"); err != nil {
		lacks(t, "this test needs `make dist`")
	}
	checkout := filepath.Dir(dist)
	shell(t, `cd "$1"; sha256sum -c SHA256SUMS`, dist)
	// Each script runs in an empty folder, and leaves ./stoke there.
	for name, script := range map[string]string{
		"the .deb": `mkdir -p root/var/lib/dpkg/updates root/var/lib/dpkg/info; : >root/var/lib/dpkg/status
			dpkg --root "$PWD/root" --log /dev/null --force-depends --force-not-root --force-script-chrootless -i "$1"/*.deb
			test -f root/etc/stoke/stoke.yaml; test -x root/usr/bin/stoke-launcher; ln -s root/usr/bin/stoke stoke
			sed "s|/usr/bin/stoke|$PWD/stoke|g" root/lib/systemd/system/stoke.service >stoke.service
			sed "s|/usr/bin/stoke|$PWD/stoke|g" root/lib/systemd/system/stoke-keeper.service >stoke-keeper.service
			test -z "$(systemd-analyze verify ./stoke.service ./stoke-keeper.service 2>&1 | grep stoke | tee /dev/stderr)"`,
		"the archive": `tar -xzf "$(ls "$1"/*.tar.gz | grep -v static)" --strip-components 1; grep -q bbolt THIRD-PARTY-LICENSES
			./stoke-launcher run m --socket none -- true; test "$(grep -ac GLIBC_2 stoke-launcher)" = 0`,
		"the static archive": `tar -xzf "$1"/*_static.tar.gz --strip-components 1; test -x stoke-launcher`,
		"a git URL":          `git clone -q "file://$2" source; make -s -C source install PREFIX="$PWD"; rm -rf source; ln -s bin/stoke stoke`,
	} {
		t.Run(name, func(t *testing.T) {
			out := shell(t, `cd "$3"; `+script+"\n./stoke demo --size 16MiB", dist, checkout, scratch(t))
			if !strings.Contains(out, "Every byte was right") {
				t.Error(out)
			}
		})
	}
	for name, from := range map[string]string{"the wheel": `"$1"/*.whl`, "the client from a git URL": `"git+file://$2#subdirectory=python"`} {
		t.Run(name, func(t *testing.T) {
			shell(t, `cd "$3"; "$4" -m pip install -q --no-deps --no-index --no-build-isolation --target site `+from+`
				test -f site/stoke/py.typed; PYTHONPATH=site "$4" -c 'import stoke; stoke.attach'`, dist, checkout, scratch(t),
				needProgram(t, "python", fromTools))
		})
	}
}
