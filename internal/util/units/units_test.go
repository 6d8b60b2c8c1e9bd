package units

import (
	"testing"
	"time"
)

func TestParseShare(t *testing.T) {
	for in, want := range map[string]int64{
		"500GiB": 500 * GiB, "500G": 500e9, "500 gb": 500e9, "512Mi": 512 * MiB, "1.5 TiB": 1536 * GiB,
		"4096": 4096, "10\u00a0kB": 10000, "80%": 800, " 12.5 % ": 125, "7 bytes": 7,
	} {
		if got, err := ParseShare(in); err != nil || got.Of(1000) != want {
			t.Errorf("ParseShare(%q) = %v, %v; want %d", in, got, err, want)
		}
	}
	for _, in := range []string{"", "-1G", "1,5G", "G", "5 gigs", "0%", "101%", "nan%", "99999999P", "5i"} {
		if got, err := ParseShare(in); err == nil {
			t.Errorf("ParseShare(%q) = %v; want an error", in, got)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for in, want := range map[string]time.Duration{
		"0": 0, "60s": time.Minute, "1m30s": 90 * time.Second, "5 Min": 5 * time.Minute,
		"1d": 24 * time.Hour, "1.5h": 90 * time.Minute, "30ms": 30 * time.Millisecond, "1 hour 2 seconds": 3602 * time.Second,
	} {
		if got, err := ParseDuration(in); err != nil || got != want {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", in, got, err, want)
		}
	}
	for _, in := range []string{"", "60", "-1s", "1 fortnight", "1s2", "999999999999d"} {
		if got, err := ParseDuration(in); err == nil {
			t.Errorf("ParseDuration(%q) = %v; want an error", in, got)
		}
	}
}

func TestParseSpeed(t *testing.T) {
	if got, err := ParseSpeed("400 MB/s"); err != nil || got != 400e6 {
		t.Errorf("got %d, %v", got, err)
	}
	if got, err := ParseSpeed("1Gbps"); err == nil {
		t.Errorf("bits were read as %d bytes", got)
	}
}

func TestSize(t *testing.T) {
	for n, want := range map[int64]string{0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", 64 * MiB: "64 MiB", 2 * TiB: "2 TiB"} {
		if got := Size(n); got != want {
			t.Errorf("Size(%d) = %q; want %q", n, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"1.5 GiB", "80%", "400MB/s", "1h30m", "9999999999999999999d", "NaN%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		share, _ := ParseShare(text)
		speed, _ := ParseSpeed(text)
		d, _ := ParseDuration(text)
		if share.Of(1<<50) < 0 || speed < 0 || d < 0 {
			t.Errorf("%q gave %v, %d and %v", text, share, speed, d)
		}
		again, err := ParseSize(Size(share.Bytes))
		if share.Bytes < 1<<61 && (err != nil || max(again-share.Bytes, share.Bytes-again) > share.Bytes/19) {
			t.Errorf("%d came back as %d, %v", share.Bytes, again, err)
		}
	})
}
