package e2e

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/big"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// loadOn has every node read the model at once. The result waits for them.
func loadOn(nodes []*node, folder string, files synth.Model) (wait func() error) {
	var readers errgroup.Group
	for _, n := range nodes {
		readers.Go(func() error {
			for _, name := range slices.Sorted(maps.Keys(files)) {
				if err := compareFile(n.path(folder+"/"+name), files[name]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return readers.Wait
}

func TestNodesThatStartTogetherShareOneCopy(t *testing.T) {
	origin, hints, files := newOrigin(t), startHints(t), synth.Llama(synth.Spec{Size: 256 * MiB, Shards: 2})
	origin.SetShape(s3stub.Shape{FirstByte: 30 * time.Millisecond, Total: 100e6})
	origin.PutModel("m", files)
	nodes := hints.join(origin, "a b c d")
	check(t, loadOn(nodes, "m", files)())
	if _, sent := origin.Sent(""); sent > files.Size()*5/4 {
		t.Errorf("the origin sent %d bytes for %d", sent, files.Size())
	}
	for _, n := range nodes {
		if _, err := os.Stat(n.path("m/missing")); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a missing key gave %v", err)
		}
	}
}

func TestALostPeerFailsNoReader(t *testing.T) {
	for _, how := range []string{"killed", "paused"} {
		t.Run(how, func(t *testing.T) {
			origin, hints, files := newOrigin(t), startHints(t), synth.Llama(synth.Spec{Size: 192 * MiB, Shards: 2})
			origin.SetShape(s3stub.Shape{Total: 60e6})
			origin.PutModel("m", files)
			nodes := hints.join(origin, "a b c")
			lost := nodes[2]
			go func() { _, _, _ = lost.try("pull", "m") }()
			wait := loadOn(nodes[:2], "m", files)
			eventually(t, "the peer is serving", func() bool { return lost.status().Peers.ServedBytes > 0 })
			if how == "paused" {
				pause(t, lost.process)
			} else {
				lost.kill()
			}
			check(t, wait())
			for _, n := range nodes[:2] {
				if got := n.logged("peer=c"); got > 1 {
					t.Errorf("the peer cost %d failures", got)
				}
			}
		})
	}
}

func TestADamagedPeerIsCaught(t *testing.T) {
	origin, hints, file := newOrigin(t), startHints(t), synth.Noise(24*MiB, 1)
	origin.Put("m/w", file)
	image := scratch(t) + "/image"
	nodes := append(hints.join(origin, "a", "--cache-dir", mountImage(t, image, "64M")+"/cache"), hints.join(origin, "b")...)
	nodes[0].run("pull", "m")
	hints.await("m", "a=disk b=none")
	rot(t, image, file, 7*MiB)
	_, err := nodes[0].DropPages(t.Context(), "m")
	check(t, err)
	nodes[1].mustRead("m/w", file)
	eventually(t, "the damage is logged", func() bool { return nodes[1].logged("fails its hash") == 1 })
}

// selfSigned writes a certificate for the addresses, and gives its path and its key's.
func selfSigned(t testing.TB, addresses ...string) (cert, key string) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	for _, address := range addresses {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(address))
	}
	der, err := x509.CreateCertificate(nil, template, template, public, private)
	check(t, err)
	keyDER, _ := x509.MarshalPKCS8PrivateKey(private)
	dir := scratch(t)
	check(t, os.WriteFile(dir+"/cert", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	check(t, os.WriteFile(dir+"/key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	return dir + "/cert", dir + "/key"
}

// Two hosts are network namespaces joined by a cable, and reach nothing else.
func TestPeersOnSeparateHostsOverTLS(t *testing.T) {
	needRoot(t)
	needProgram(t, "ip", "the iproute2 package")
	one, two := fmt.Sprint("stoke-one-", os.Getpid()), fmt.Sprint("stoke-two-", os.Getpid())
	t.Cleanup(func() { _ = exec.Command("sh", "-c", "ip netns del "+one+"; ip netns del "+two).Run() })
	shell(t, `ip netns add $1; ip netns add $2; ip -n $1 link add cable type veth peer name cable netns $2
		ip -n $1 addr add 192.0.2.1/24 dev cable; ip -n $2 addr add 192.0.2.2/24 dev cable
		for host in $1 $2; do ip -n $host link set cable up; ip -n $host link set lo up; done`, one, two)
	share, file := scratch(t), synth.Noise(20*MiB, 1)
	data := make([]byte, file.Size)
	_, _ = file.ReadAt(data, 0)
	check(t, os.WriteFile(share+"/w", data, 0o600))
	cert, key := selfSigned(t, "192.0.2.1", "192.0.2.2")
	env := []string{
		"STOKE_SOURCE=file://" + share, "STOKE_HINTS=https://192.0.2.1:7070", "STOKE_TOKEN_FILE=" + tokenFile(t, token),
		"STOKE_TLS_CERT=" + cert, "STOKE_TLS_KEY=" + key, "STOKE_TLS_CA=" + cert,
	}
	var nodes []*node
	for _, host := range []string{one, two} {
		n := newNode(t, "", "--node", host, "--listen", ":7071")
		n.netns, n.env = host, append(n.env, env...)
		nodes = append(nodes, n.start())
	}
	hints, err := child.Start(nodes[0].command(t.Context(), "hints", "--listen", ":7070"))
	check(t, err)
	t.Cleanup(hints.Kill)
	nodes[1].run("pull", "w")
	eventually(t, "both have reported", func() bool {
		out, _, _ := nodes[0].try("where", "w")
		return strings.Contains(out, "100%") && nodes[0].reporting()
	})
	nodes[0].mustRead("w", file)
	if s := nodes[0].status(); s.Peers.Bytes != file.Size || s.Origin.Bytes != 0 {
		t.Errorf("got %+v", s)
	}
}
