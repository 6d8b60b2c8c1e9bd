package s3

import (
	"net/http"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/s3stub"
	"stoke.dev/stoke/internal/synth"
)

func TestConformance(t *testing.T) {
	for _, v := range s3stub.Env {
		name, value, _ := strings.Cut(v, "=")
		t.Setenv(name, value)
	}
	for name, ignored := range map[string]string{"exact": "", "ignores If-Match": "If-Match", "ignores Range": "Range"} {
		t.Run(name, func(t *testing.T) {
			server, err := s3stub.Start()
			if err != nil {
				t.Fatal(err)
			}
			defer server.Close()
			server.SetQuirks(s3stub.Quirks{PageSize: 2})
			server.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
				r.Header.Del(ignored)
				return false
			})
			server.Put("teammate/x", synth.Bytes(nil))
			source, err := New(t.Context(), s3stub.Bucket, "/team", Options{Endpoint: server.URL})
			if err != nil {
				t.Fatal(err)
			}
			origintest.Run(t, origintest.Subject{
				Source: source,
				Put:    func(key string, data []byte) { server.Put("team/"+key, synth.Bytes(data)) },
				Delete: func(key string) { server.Delete("team/" + key) },
			})
		})
	}
}
