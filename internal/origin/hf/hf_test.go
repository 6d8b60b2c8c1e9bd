package hf

import (
	"context"
	"io"
	"iter"
	"net/http"
	"path"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// inRepo shows one repo as a whole source.
type inRepo struct{ *Source }

func (s inRepo) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return s.Source.List(ctx, path.Join("r", dir))
}

func (s inRepo) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	clear(s.links) // A link outlives its commit, and still gives that commit's bytes.
	obj.Key = "r/" + obj.Key
	return s.Source.Read(ctx, obj, off, n)
}

func TestConformance(t *testing.T) {
	origintest.Trust(t)
	t.Setenv("HF_TOKEN", hubstub.Token)
	t.Run("plain", func(t *testing.T) { conform(t, hubstub.Start(t)) })
	t.Run("TLS with HTTP/2 on offer", func(t *testing.T) { conform(t, hubstub.StartTLS(t)) })
}

func conform(t *testing.T, hub *hubstub.Hub) {
	files, last := synth.Model{}, ""
	hub.Set(hubstub.Settings{PageSize: 2, Xet: true, Private: map[string]bool{"org/r": true}})
	commit := func() {
		hub.Squash(last)
		last = hub.Commit("org/r", "main", files)
	}
	source, err := New(hub.URL+"/", "org", time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	origintest.Run(t, origintest.Subject{
		Source: inRepo{source},
		Put:    func(key string, data []byte) { files[key] = synth.Bytes(data); commit() },
		Delete: func(key string) { delete(files, key); commit() },
	})
}

func TestKeys(t *testing.T) {
	s, _ := New(DefaultEndpoint, "", time.Minute)
	for key, want := range map[string][3]string{
		"org/m/a/b": {"org/m", "main", "a/b"}, "org/m@v1": {"org/m", "v1", ""}, "gpt2@main/config.json": {"gpt2", "main", "config.json"},
		"org/m@refs/pr/4/x": {"org/m", "refs/pr/4", "x"}, "org/m@refs%2Fpr%2F4/x": {"org/m", "refs/pr/4", "x"},
		"org/.git": {}, "org/a--b": {}, "org/m@": {}, "org/m@..%2F..": {}, "org/m?x": {},
	} {
		if repo, revision, path, ok := s.split(key); ok != (want[0] != "") || ok && want != [3]string{repo, revision, path} {
			t.Errorf("%s gave %q, %q, %q, %v", key, repo, revision, path, ok)
		}
	}
}

func TestPauses(t *testing.T) {
	now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for want, header := range map[time.Duration]http.Header{
		55 * time.Second: {"Ratelimit": {`"api";r=0;t=55`}}, 7 * time.Second: {"Retry-After": {"7"}}, 0: {},
		9 * time.Second: {"Ratelimit": {`"api";r=40;t=200, "resolvers";r=0;t=9`}},
		time.Minute:     {"Retry-After": {now.Add(time.Minute).Format(http.TimeFormat)}}, time.Hour: {"Retry-After": {"999999999"}},
	} {
		if got := pauseOf(header, now); got != want {
			t.Errorf("%v gave %v", header, got)
		}
	}
}
