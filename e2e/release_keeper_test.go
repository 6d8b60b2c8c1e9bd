package e2e

import (
	"strconv"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
)

// keepAs starts a release's keeper.
func (n *node) keepAs(commit string) {
	n.t.Helper()
	n.binary = releasedStoke(n.t, commit)
	keeper := n.keep()
	n.binary = ""
	version := shell(n.t, `"/proc/$1/exe" version`, strconv.Itoa(keeper.PID()))
	if !strings.Contains(version, commit) {
		n.t.Fatalf("the keeper is %s; want %s", version, commit)
	}
}

func TestAReleasedKeeperServesTodaysDaemon(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		eachMode(t, func(t *testing.T, flags ...string) {
			origin, files, large := newOrigin(t), twoShards(4*MiB, 1), synth.Noise(48*MiB, 2)
			origin.PutModel("m", files)
			origin.Put("large/w", large)
			n := newNode(t, origin.URL, append(flags, "--prefetch", "off")...)
			n.keepAs(commit)
			n.start().mustReadModel("m", files)
			n.awaitDisk("m")
			n.quiet()

			origin.Reset()
			n.mustReadModel("m", files)
			gets, _ := origin.Sent("m/")
			if gets > 0 {
				t.Errorf("a warm read took %d requests", gets)
			}
			listed := n.names("")
			if listed != "large/,m/" {
				t.Errorf("the mount lists %s", listed)
			}

			warm, cold, mapped := n.open("m/"+shard1), n.open("large/w"), mapFile(t, n.path("large/w"))
			for i, end := range []func(){n.stop, n.kill} {
				end()
				check(t, compare(warm, files[shard1], 0, files[shard1].Size))
				n.start()
				offset := int64(i) * 24 * MiB
				check(t, compare(cold, large, offset, MiB))
				mapped.mustTouch(large, offset+12*MiB, MiB)
				n.mustReadModel("m", files)
			}
		})
	})
}

func TestAnUpgradeFromAReleaseKeepsItsReaders(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		eachMode(t, func(t *testing.T, flags ...string) {
			origin, files, large := newOrigin(t), twoShards(4*MiB, 1), synth.Noise(48*MiB, 2)
			origin.PutModel("m", files)
			origin.Put("large/w", large)
			n := newNode(t, origin.URL, append(flags, "--prefetch", "off")...)
			n.keepAs(commit)
			n.startAs(commit).run("pull", "m")
			warm, cold, mapped := n.open("m/"+shard1), n.open("large/w"), mapFile(t, n.path("large/w"))
			check(t, compare(cold, large, 0, MiB))
			n.quiet()
			if n.model("large").CachedBytes >= large.Size/2 {
				t.Fatal("the release left too little for today's daemon to fetch")
			}
			n.stop()

			read := make(chan error, 1)
			go func() { read <- compare(cold, large, 24*MiB, 8*MiB) }()
			n.start()
			check(t, <-read)
			mapped.mustTouch(large, 0, large.Size)
			check(t, compare(warm, files[shard1], 0, files[shard1].Size))
			n.mustReadModel("m", files)
			n.fails(1, []string{"evict", "m"}, "in use")
			if n.mounts() != 1 {
				t.Errorf("there are %d mounts", n.mounts())
			}
		})
	})
}
