package usage

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

func TestRecordsAcrossMonthsAndDamage(t *testing.T) {
	dir := t.TempDir() + "/usage"
	report := func(req api.UsageRequest) string {
		l, err := Open(dir, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		got := l.Report(req, []string{"idle", "hidden"}, func(name string) bool { return name != "hidden" })
		return fmt.Sprint(api.Usage{Since: got.Since, Until: got.Until, Tenants: slices.Collect(got.Rows)})
	}
	l, _ := Open(dir, nil)
	eve := time.Date(2027, 1, 1, 1, 0, 0, 0, time.FixedZone("east", 2*3600))
	for i, at := range []time.Time{eve, eve, eve.Add(time.Hour)} {
		l.Add(at, "a", Record{FetchedBytes: 10 << i, Starts: 1, CacheByteHours: 0.5})
		l.Add(at, "hidden", Record{Starts: 1})
	}
	if err := l.Save(); err != nil {
		t.Fatal(err)
	}
	for req, want := range map[api.UsageRequest]string{
		{}:                    "{ 2026-12-31 2027-01-01 [{a  70 0 3 1.5 0} {idle  0 0 0 0 0}]}",
		{Until: "2026-12-31"}: "{ 2026-12-31 2026-12-31 [{a  30 0 2 1 0} {idle  0 0 0 0 0}]}",
		{Daily: true}:         "{ 2026-12-31 2027-01-01 [{a 2026-12-31 30 0 2 1 0} {a 2027-01-01 40 0 1 0.5 0}]}",
	} {
		if got := report(req); got != want {
			t.Errorf("%+v gave %s", req, got)
		}
	}
	_ = os.Truncate(dir+"/2026-12.json", 20)
	got := report(api.UsageRequest{Daily: true})
	kept, _ := filepath.Glob(dir + "/2026-12.json.damaged-*")
	if len(kept) != 1 || got != "{ 2027-01-01 2027-01-01 [{a 2027-01-01 40 0 1 0.5 0}]}" {
		t.Errorf("got %s, and kept %q", got, kept)
	}
}
