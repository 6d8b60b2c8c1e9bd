// Package units reads and prints sizes, speeds and durations as people type them.
package units

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Binary sizes.
const (
	KiB int64 = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i)?)?\s*(?:b|bytes?)?$`)

// ParseSize reads a byte count. As in Kubernetes, G and GB are powers of ten,
// and Gi and GiB powers of two. Case and spaces do not matter.
func ParseSize(s string) (int64, error) {
	m := sizePattern.FindStringSubmatch(normalize(s))
	if m == nil {
		return 0, fmt.Errorf("%q is not a size; write it like 500GiB, 500G or 512Mi, with a point for decimals and no separators", s)
	}
	n, _ := strconv.ParseFloat(m[1], 64) // The pattern admits only numbers; an overflow is caught below.
	if m[2] != "" {
		base := 1000.0
		if m[3] != "" {
			base = 1024
		}
		n *= math.Pow(base, float64(1+strings.Index("kmgtp", m[2])))
	}
	if n >= 1<<62 {
		return 0, fmt.Errorf("%q is too large; the most is 4096PiB", s)
	}
	return int64(math.Round(n)), nil
}

// ParseSpeed reads bytes a second, such as 400MB/s. The "/s" is optional.
func ParseSpeed(s string) (int64, error) {
	n, err := ParseSize(strings.TrimSuffix(normalize(s), "/s"))
	if err != nil {
		return 0, fmt.Errorf("%q is not a speed; write bytes a second, like 400MB/s or 1GiB/s", s)
	}
	return n, nil
}

// A Share is a size given either in bytes or as a percentage of some total.
type Share struct {
	Bytes   int64
	Percent float64
}

// ParseShare reads a size or a percentage, such as 80%.
func ParseShare(s string) (Share, error) {
	number, isPercent := strings.CutSuffix(normalize(s), "%")
	if !isPercent {
		n, err := ParseSize(s)
		return Share{Bytes: n}, err
	}
	p, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil || !(p > 0 && p <= 100) {
		return Share{}, fmt.Errorf("%q is not a percentage above 0 and up to 100; write it like 80%%", s)
	}
	return Share{Percent: p}, nil
}

// Of gives the share in bytes.
func (s Share) Of(total int64) int64 {
	if s.Percent > 0 {
		return int64(float64(total) * s.Percent / 100)
	}
	return s.Bytes
}

var (
	durationPart  = regexp.MustCompile(`^(\d+(?:\.\d*)?|\.\d+)\s*([a-zµ]+)\s*`)
	durationUnits = map[time.Duration]string{
		time.Microsecond: " us µs ",
		time.Millisecond: " ms msec millisecond milliseconds ",
		time.Second:      " s sec secs second seconds ",
		time.Minute:      " m min mins minute minutes ",
		time.Hour:        " h hr hrs hour hours ",
		24 * time.Hour:   " d day days ",
	}
)

// ParseDuration reads 90s, 1m30s, "5 min" or 1d. A number without a unit is
// refused, except 0: it could be seconds or milliseconds.
func ParseDuration(s string) (time.Duration, error) {
	rest := normalize(s)
	if rest == "0" {
		return 0, nil
	}
	bad := fmt.Errorf("%q is not a duration; write a number and a unit, like 60s, 5m or 1h30m", s)
	var total float64
	for first := true; first || rest != ""; first = false {
		m := durationPart.FindStringSubmatch(rest)
		if m == nil {
			return 0, bad
		}
		var unit time.Duration
		for d, names := range durationUnits {
			if strings.Contains(names, " "+m[2]+" ") {
				unit = d
			}
		}
		n, _ := strconv.ParseFloat(m[1], 64)
		total += n * float64(unit)
		if unit == 0 || total >= 1<<62 {
			return 0, bad
		}
		rest = rest[len(m[0]):]
	}
	return time.Duration(math.Round(total)), nil
}

// normalize folds case and every kind of space, the no-break ones included.
func normalize(s string) string {
	return strings.ToLower(strings.Join(strings.Fields(s), " "))
}

// Size prints n in the largest binary unit that it fills.
func Size(n int64) string {
	if n < KiB {
		return fmt.Sprintf("%d B", n)
	}
	value, unit := float64(n)/1024, 0
	for ; value >= 1024 && unit < 4; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%s %ciB", strings.TrimSuffix(fmt.Sprintf("%.1f", value), ".0"), "KMGTP"[unit])
}

// Speed prints bytes a second in MB/s, as networks and disks are sold.
func Speed(bytesPerSecond float64) string {
	return fmt.Sprintf("%.0f MB/s", bytesPerSecond/1e6)
}
