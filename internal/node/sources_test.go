package node

import (
	"strings"
	"testing"
)

func FuzzParseSource(f *testing.F) {
	for _, seed := range []string{"s3://bucket/prefix", "hub = hf://org/", "file:///a%20b", "..=s3://key:sec/ret@bucket"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := ParseSource(text)
		leavesItsFolder := strings.Contains(s.Name, "/") || s.Name == ".."
		if err == nil && (leavesItsFolder || strings.Contains(s.host, "@")) {
			t.Errorf("%q gave %+v", text, s)
		}
	})
}
