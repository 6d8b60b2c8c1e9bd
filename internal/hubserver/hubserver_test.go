package hubserver

import (
	"io/fs"
	"testing"
)

func FuzzRequest(f *testing.F) {
	f.Add("/api/models/org/m/tree/refs%2Fpr%2F4/a%2Fb", "bytes=0-5", int64(3))
	f.Add("/gpt2/resolve/main/config.json", "bytes=-9", int64(100))
	f.Add("/%2E%2E/m/resolve/main/x", "bytes=7-", int64(0))
	f.Fuzz(func(t *testing.T, path, header string, size int64) {
		if c, ok := parse(path); ok && (!fs.ValidPath(c.repo) || c.repo == ".") {
			t.Errorf("%q names the repo %q", path, c.repo)
		}
		size &= 1<<42 - 1
		if off, end, partial := parseRange(header, size); off < 0 || end > size || !partial && end-off != size {
			t.Errorf("%q of %d gave %d to %d", header, size, off, end)
		}
	})
}
