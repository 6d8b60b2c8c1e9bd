package fleetsim

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func traceAt(first, second string) []byte {
	return fmt.Appendf(nil, "time,model,size,duration\n%q,a,1GB,1\n%q,a,1GB,1\n", first, second)
}

func TestEachWayToWriteATime(t *testing.T) {
	const anHourBefore = "2026-01-31T11:00:00Z"
	for text, after := range map[string]time.Duration{
		"2026-01-31T12:00:00+0000":                0,
		"2026-01-31T06:30:00-0530":                0,
		"2026-01-31 13:00:00+01":                  0,
		"2026-01-31 13:00:00 +01:00":              0,
		"2026-01-31 13:00:00.25 +0100 CET":        250 * time.Millisecond,
		"2026-01-31 12:00:00,250":                 250 * time.Millisecond,
		"2026-01-31 12:00:00 UTC":                 0,
		"2026-01-31t12:00:00z":                    0,
		"2026-01-31 12:00":                        0,
		"2026/1/31 12:00:00":                      0,
		"2026-01-31 1:00:00 PM":                   time.Hour,
		"2026-02-01":                              12 * time.Hour,
		"20260131T120000Z":                        0,
		"Sat, 31 Jan 2026 12:00:00 GMT":           0,
		"31/Jan/2026:13:00:00 +0100":              0,
		"1769860800":                              0,
		"1769860800.25":                           250 * time.Millisecond,
		"1769860800250":                           250 * time.Millisecond,
		"1769860800250.0":                         250 * time.Millisecond,
		"1.76986080025e+12":                       250 * time.Millisecond,
		"1769860800250000":                        250 * time.Millisecond,
		"1769860800250000000":                     250 * time.Millisecond,
		"2026-01-31T12:00:00.000+00:00":           0,
		"2026-01-31 12:00:00.000000000 +0000 UTC": 0,
	} {
		trace, err := ReadCSV(traceAt(anHourBefore, text))
		if err != nil || trace[1].At.Round(time.Millisecond) != time.Hour+after {
			t.Errorf("%q gave %v, %v", text, trace, err)
		}
	}
}

func TestATimeThatCouldBeMisreadIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"01/02/2026 12:00":        "year first",
		"2026-01-31 12:00:00 CST": "offset",
		"1.76986E+12":             "digits",
		"50000000000":             "milliseconds",
		"9999-01-01":              "year",
		"90":                      "one kind",
		"-5":                      "neither",
		"NaN":                     "neither",
	} {
		_, err := ReadCSV(traceAt("2026-01-31T11:00:00Z", text))
		if got := fmt.Sprint(err); !strings.Contains(got, "line 3") || !strings.Contains(got, text) || !strings.Contains(got, want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestASpreadsheetsNumbersAreNotGuessed(t *testing.T) {
	for text, want := range map[string]string{
		string(traceAt("46053.5", "46053.5020833333")): "days",
		string(traceAt("0", "46053.5020833333")):       "<nil>",
		string(traceAt("46053.5", "46060.125")):        "<nil>",
		"time;model;size;duration\n0;a;1GB;1.200\n":    "line 2: the point",
		"time;model;size;duration\n0;a;1GB;1.200s\n":   "<nil>",
	} {
		if _, err := ReadCSV([]byte(text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
