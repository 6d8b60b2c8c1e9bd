package limit

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestABudgetWaitsAndThenRefuses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBudget("10 things", 10, time.Second)
		release, err := b.Take(t.Context(), 99)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := b.Take(t.Context(), 1); err == nil || !strings.Contains(err.Error(), "limit of 10 things") {
			t.Errorf("when full: %v", err)
		}
		time.AfterFunc(time.Second/2, release)
		if _, err := b.Take(t.Context(), 10); err != nil {
			t.Errorf("freed during the wait: %v", err)
		}
	})
}

// The count is never below what a decoder makes of the text.
func FuzzCountItems(f *testing.F) {
	for _, seed := range []string{`[]`, `[ {}, [1 ,"a,]\\"], "\"[,"]`, `{"a":[[],[null]],"b":{"c":1,"d":[0]}}`, `]]"`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := CountItems("it", []byte(text), 1<<30)
		if err != nil || !json.Valid([]byte(text)) {
			return
		}
		want := 0
		var open []json.Token
		in := json.NewDecoder(strings.NewReader(text))
		in.UseNumber()
		for token, err := in.Token(); err == nil; token, err = in.Token() {
			if token == json.Delim(']') || token == json.Delim('}') {
				open = open[:len(open)-1]
				continue
			}
			if len(open) > 0 && open[len(open)-1] == json.Delim('[') {
				want++
			}
			if _, opens := token.(json.Delim); opens {
				open = append(open, token)
			}
		}
		if got != want {
			t.Errorf("%s has %d items, not %d", text, want, got)
		}
	})
}

func TestANameIsCountedAsItIsQuoted(t *testing.T) {
	for name, fits := range map[string]bool{"abcdef": true, "abcdefg": false, `a"bcd`: true, `a"bcde`: false, "<": true, "<a": false} {
		if err := Name("it", name, 6); (err == nil) != fits {
			t.Errorf("%q gave %v", name, err)
		}
	}
}

func TestAStreamBoundsEachValueAndNotTheirSum(t *testing.T) {
	item := `"` + strings.Repeat("x", MaxValue/2) + `"`
	for text, want := range map[string]string{
		"[" + item + "," + item + "," + item + "]":    "3 <nil>",
		`[1,"` + strings.Repeat("x", MaxValue) + `"]`: "2 one object in the request is over the limit of 3 MiB",
		"[" + strings.Repeat(" ", 3*MaxValue) + "]":   "0 one object",
		"null": "0 <nil>",
		"{}":   "0 expected [",
		"[1":   "1 EOF",
	} {
		s, items := NewStream(strings.NewReader(text)), 0
		err := s.List(func() error { items++; return s.Skip() })
		if got := fmt.Sprint(items, " ", err); !strings.HasPrefix(got, want) {
			t.Errorf("%.20s gave %s", text, got)
		}
	}
}
