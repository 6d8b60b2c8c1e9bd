package fleetsim

// The ways that logs, databases and spreadsheets write a time.

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	// firstDate is in 1973. A time before it counts from the trace's start, and any other from 1970.
	firstDate = 1e8 * time.Second
	// maxSeconds is in 2096. So no number is a likely date in two units.
	maxSeconds = 4e9

	// The time between any two of these years fits in a Duration.
	firstYear, lastYear = 1899, 2150
)

// layouts has no day or month that comes first as a number, since 01/02/2026 is two dates.
var layouts = func() (all []string) {
	for _, date := range []string{"2006-1-2", "2006/1/2", "Mon, 2 Jan 2006", "2 Jan 2006", "Jan 2, 2006"} {
		all = append(all, date)
		for _, clock := range []string{"T15:04:05", " 15:04:05", "T15:04", " 15:04", " 3:04:05 PM", " 3:04 PM"} {
			all = append(all, date+clock)
		}
	}
	return append(all, "20060102T150405", "2/Jan/2006:15:04:05")
}()

// zone is what may follow a clock. Only with an offset before it is a zone's name passed over.
var zone = regexp.MustCompile(`^(.*[:T]\d+(?:[.,]\d+)?(?: [AP]M)?) ?(?:Z|UTC|GMT|([+-])([01]\d)(?::?([0-5]\d))?(?: [A-Z]+)?)$`)

// A clock reads the times of one trace.
type clock struct {
	first  string // The first time, as it was written.
	isDate bool
	layout string // Of the last date. The next is likely to have it too.

	dayNumber  string // A time that looks like a spreadsheet's count of days.
	hasSeconds bool   // Some time cannot be one.
}

// A spreadsheet's count of days is between 40,000 and 59,999 from 2009 to 2064.
var dayNumber = regexp.MustCompile(`^[45]\d{4}(\.\d+)?$`)

// checkUnit comes after the last time.
func (c *clock) checkUnit() error {
	if c.dayNumber == "" || c.hasSeconds {
		return nil
	}
	return fmt.Errorf("times like %q may be a spreadsheet's days; format them as dates, or put an s after each if they are seconds",
		c.dayNumber)
}

// read gives a time from the trace's start, or from 1970.
func (c *clock) read(text string) (time.Duration, error) {
	at, err := c.parse(text)
	if err != nil {
		return 0, err
	}
	const fewDigits = len("46053.125") // Seconds seldom have more, and days seldom so few.
	if !dayNumber.MatchString(text) {
		c.hasSeconds = true
	} else if len(text) > fewDigits {
		c.dayNumber = text
	}
	if c.first == "" {
		c.first = text
		c.isDate = at >= firstDate
	}
	if c.isDate != (at >= firstDate) {
		return 0, fmt.Errorf("of the times %q and %q, one is a date and one counts from the start; write all of one kind", c.first, text)
	}
	return at, nil
}

func (c *clock) parse(text string) (time.Duration, error) {
	if n, err := strconv.ParseFloat(text, 64); err == nil && n >= firstDate.Seconds() {
		return sinceEpoch(text, n)
	}
	if at, err := seconds(text); err == nil {
		return at, nil
	}
	when, ok := c.parseDate(text)
	if !ok {
		return 0, fmt.Errorf("the time %q is neither seconds nor like 2026-01-31T12:00:00Z; "+
			"write the year first, and a zone as an offset like +0100", text)
	}
	if when.Year() < firstYear || when.Year() > lastYear {
		return 0, fmt.Errorf("the time %q is not between %d and %d; correct its year", text, firstYear, lastYear)
	}
	return when.Sub(time.Unix(0, 0)), nil
}

// sinceEpoch tells a Unix time's unit by its size.
func sinceEpoch(text string, n float64) (time.Duration, error) {
	const digitsOfASecond = 10
	mantissa, _, hasExponent := strings.Cut(text, "E+") // As spreadsheets write it. Programs drop only zeros.
	if hasExponent && len(strings.ReplaceAll(mantissa, ".", "")) < digitsOfASecond {
		return 0, fmt.Errorf("the time %q has lost its last digits; format the column as whole numbers, and export it again", text)
	}
	for _, unit := range []time.Duration{time.Second, time.Millisecond, time.Microsecond, time.Nanosecond} {
		inSeconds := n * unit.Seconds()
		if inSeconds >= firstDate.Seconds() && inSeconds < maxSeconds {
			return time.Duration(n * float64(unit)), nil
		}
	}
	return 0, fmt.Errorf("the time %q is no Unix time in seconds, milliseconds, microseconds or nanoseconds; "+
		"write it like 2026-01-31T12:00:00Z", text)
}

// parseDate takes a time with no zone for UTC.
func (c *clock) parseDate(text string) (time.Time, bool) {
	text, offset := cutZone(strings.ToUpper(strings.Join(strings.Fields(text), " ")))
	if when, err := time.Parse(c.layout, text); err == nil && c.layout != "" {
		return when.Add(-offset), true
	}
	for _, layout := range layouts {
		if when, err := time.Parse(layout, text); err == nil {
			c.layout = layout
			return when.Add(-offset), true
		}
	}
	return time.Time{}, false
}

func cutZone(text string) (local string, offset time.Duration) {
	match := zone.FindStringSubmatch(text)
	if match == nil {
		return text, 0
	}
	hours, _ := strconv.Atoi(match[3]) // What is left out is zero.
	minutes, _ := strconv.Atoi(match[4])
	offset = time.Duration(hours)*time.Hour + time.Duration(minutes)*time.Minute
	if match[2] == "-" {
		offset = -offset
	}
	return match[1], offset
}
