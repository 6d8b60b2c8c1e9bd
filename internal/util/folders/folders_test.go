package folders

import (
	"os"
	"testing"
)

func TestUnmounted(t *testing.T) {
	fstab := t.TempDir() + "/fstab"
	const table = "# /dev/old /mnt/old ext4 defaults\r\nUUID=1 / ext4 defaults 0 1\r\n\r\n" +
		"proc\t/proc/\tproc\tdefaults\n/swap none swap sw 0 0\n" +
		"/dev/a /mnt/no\\040disk xfs noatime,nofail 0 2\n/dev/b /mnt/spare xfs noauto 0 0\n/dev/c /mnt/late/ xfs nofail"
	if err := os.WriteFile(fstab, []byte(table), 0o600); err != nil {
		t.Fatal(err)
	}
	for dir, want := range map[string]string{
		"/mnt/late/stoke": "/mnt/late", "/mnt/late": "/mnt/late", "/mnt/no disk/stoke": "/mnt/no disk",
		"/mnt/later/stoke": "", "/mnt/spare/stoke": "", "/mnt/old/stoke": "", "/proc/stoke": "", "/var/cache/stoke": "",
	} {
		if got := Unmounted(fstab, dir); got != want {
			t.Errorf("%s gave %q; want %q", dir, got, want)
		}
	}
}
