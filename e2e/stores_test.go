package e2e

// Several sources, each with its own settings.

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func s3At(server *s3stub.Server) string { return "s3://" + s3stub.Bucket + "?endpoint=" + server.URL }

// withSourceFile gives a node whose sources are those of a config file, and a function that writes it.
func withSourceFile(t *testing.T, endpoint string) (n *node, write func(sources string)) {
	file := scratch(t) + "/stoke.yaml"
	n = newNode(t, endpoint, "--config", file)
	n.env = append(n.env, "STOKE_SOURCE=")
	return n, func(sources string) { check(t, os.WriteFile(file, []byte("source: "+sources), 0o600)) }
}

// hangUp sends SIGHUP, and waits for one more line with these words.
func (n *node) hangUp(words string) {
	n.t.Helper()
	before := n.logged(words)
	check(n.t, syscall.Kill(n.process.PID(), syscall.SIGHUP))
	eventually(n.t, "the log says "+words, func() bool { return n.logged(words) > before })
}

func TestSourcesReload(t *testing.T) {
	t.Parallel()
	one, two, three := newOrigin(t), newOrigin(t), newOrigin(t)
	large := synth.Noise(40*MiB, 1)
	one.Put("m/w", text("one"))
	two.Put("m/w", text("two"))
	two.Put("large/w", large)
	three.Put("m/w", text("three"))
	n, write := withSourceFile(t, one.URL)
	write(`{a: "s3://models"}`)
	n.start("--prefetch", "off").mustRead("a/m/w", text("one"))

	write(fmt.Sprintf(`{a: "s3://models", b: {url: "s3://models", endpoint: %q}}`, two.URL))
	n.hangUp("reloaded the sources")
	n.mustRead("b/m/w", text("two"))
	opened := n.open("b/large/w")

	for sources, why := range map[string]string{
		`{a: {url: "s3://models", regoin: x}}`:  "did you mean",
		`{a: "s3://models?profile=absent"}`:     "absent",
		`"s3://models"`:                         "restart the daemon",
		`{a: "file://` + n.mount + `/b"}`:       "inside one another",
		`{a: "s3://models?secret-key=hunter2"}`: "may not hold credentials",
	} {
		write(sources)
		n.hangUp(why)
	}
	if n.names("") != "a/,b/" || len(n.status().Sources) != 2 || n.logged("did not reload") != 5 || n.logged("hunter2") > 0 {
		t.Errorf("after bad files the mount has %s", n.names(""))
	}

	write(fmt.Sprintf(`{a: %q}`, s3At(three)))
	n.hangUp("reloaded the sources")
	n.run("pull", "a/m") // The load of a moment ago would keep its revision.
	n.mustRead("a/m/w", text("three"))
	check(t, compare(opened, large, 0, large.Size))
	n.fails(1, []string{"pull", "b/m"}, "no model")
	if sources := n.status().Sources; n.names("") != "a/" || len(sources) != 1 || sources[0].URL != s3At(three) {
		t.Errorf("the mount has %s, and the status %v", n.names(""), sources)
	}
}

func TestASourceThatMovesToItsCopyKeepsItsCache(t *testing.T) {
	t.Parallel()
	first, copied, file := newOrigin(t), newOrigin(t), synth.Noise(8*MiB, 1)
	first.Put("m/w", file)
	copied.Put("m/w", file)
	n, write := withSourceFile(t, first.URL)
	write(s3At(first))
	n.start().run("pull", "m")
	write(s3At(copied))
	n.hangUp("reloaded the sources")
	first.Close()
	n.mustRead("m/w", file)
	n.run("evict", "m")
	n.mustRead("m/w", file)
}

func TestAnEndpointThatMovesIntoTheURLKeepsTheCache(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := serve(t, origin)
	n.run("pull", "m")
	n.stop()
	origin.Close()
	n.env = append(n.env, "STOKE_S3_ENDPOINT=")
	n.start("--source", s3At(origin)+"&region=eu-west-1").mustRead("m/w", text("w"))
}

func TestUnusableSourcesLeaveTheOthersServing(t *testing.T) {
	t.Parallel()
	good, silent, denied := newOrigin(t), newOrigin(t), newOrigin(t)
	good.Put("m/w", text("good"))
	denied.Put("m/w", text("let in"))
	silent.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		<-r.Context().Done()
		return true
	})
	denied.SetFault(refuseAll(403, "SignatureDoesNotMatch"))
	n := newNode(t, good.URL, "--read-timeout", "10m",
		"--source", "silent="+s3At(silent), "--source", "denied="+s3At(denied), "--source", "good=s3://models")
	n.start().mustRead("good/m/w", text("good"))
	eventually(t, "the log names the source", func() bool { return n.logged("source=denied") > 0 })
	n.fails(1, []string{"pull", "denied/m"}, denied.URL, "AWS_SECRET_ACCESS_KEY")
	denied.SetFault(nil)
	eventually(t, "it is tried again", func() bool { return compareFile(n.path("denied/m/w"), text("let in")) == nil })
}

func TestTwoEndpointFlagsGetAWarning(t *testing.T) {
	t.Parallel()
	first, last := newOrigin(t), newOrigin(t)
	last.Put("m/w", text("last"))
	const advice = "NAME=s3://bucket/prefix?endpoint=URL"
	once, twice := serve(t, first, "--s3-endpoint", last.URL), serve(t, first, "--s3-endpoint", first.URL, "--s3-endpoint", last.URL)
	twice.mustRead("m/w", text("last"))
	if once.logged(advice) != 0 || twice.logged(advice) != 1 {
		t.Errorf("one flag logs %s; two log %s", once.process.Log(), twice.process.Log())
	}
}

func TestASecretInASourceIsNotEchoed(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	_, said, code := newNode(t, origin.URL).try("serve", "--source", s3At(origin)+"&secret_key=hunter2")
	if code != 2 || strings.Contains(said, "hunter2") || !strings.Contains(said, "AWS_SECRET_ACCESS_KEY") {
		t.Errorf("it exited with %d, and said %s", code, said)
	}
}

// BenchmarkStores times cold loads from one server that speaks as each store in turn. The target is 1.05.
func BenchmarkStores(b *testing.B) {
	server, model := newOrigin(b), synth.Llama(synth.Spec{Size: 1 << 30, Shards: 4, Seed: 1})
	server.PutModel("m", model)
	server.SetShape(s3stub.Typical)
	stores := []struct {
		scheme, place string
		dialect       s3stub.Fault
	}{{"s3", "", nil}, {"gs", "", origintest.AsGCS()}, {"az", "account/", origintest.AsAzure}}
	tokens := httptest.NewServer(http.HandlerFunc(grantToken))
	defer tokens.Close()
	key := scratch(b) + "/key.json"
	origintest.WriteGoogleKey(b, key, tokens.URL)

	const rounds = 5
	seconds := map[string][]float64{}
	for round := range rounds {
		for i := range stores {
			store := stores[(round+i)%len(stores)] // None always goes first.
			server.SetFault(store.dialect)
			n := newNode(b, server.URL, "--source", store.scheme+"://"+store.place+s3stub.Bucket+"?endpoint="+server.URL)
			n.env = append(append(n.env, cloudEnv(key, tokens.URL)...), "AZURE_STORAGE_KEY=a2V5")
			n.start()
			time.Sleep(time.Second) // So that the last load's work has ended.
			seconds[store.scheme] = append(seconds[store.scheme], n.timeLoad("m", model).Seconds())
			n.stop()
			check(b, os.RemoveAll(n.cache))
		}
	}
	median := func(scheme string) float64 { return slices.Sorted(slices.Values(seconds[scheme]))[rounds/2] }
	b.ReportMetric(median("s3"), "s3-seconds")
	b.ReportMetric(median("s3")*float64(s3stub.Typical.Total)/float64(model.Size()), "s3-times-the-wire")
	b.ReportMetric(median("gs")/median("s3"), "gs-times-s3")
	b.ReportMetric(median("az")/median("s3"), "az-times-s3")
}

// timeLoad reads a model's files in order, and checks their bytes.
func (n *node) timeLoad(folder string, m synth.Model) time.Duration {
	began := time.Now()
	for _, name := range slices.Sorted(maps.Keys(m)) {
		n.mustRead(folder+"/"+name, m[name])
	}
	return time.Since(began)
}

const googleToken = "granted-google-token"

func grantToken(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/revoked" {
		http.Error(w, `{"error": "invalid_grant"}`, http.StatusBadRequest)
		return
	}
	fmt.Fprintf(w, `{"access_token": %q, "expires_in": 3600}`, googleToken)
}

// cloudEnv keeps the credential chains of Google and Azure to a test's own key and token service.
func cloudEnv(googleKey, tokenURL string) []string {
	return []string{
		"GOOGLE_APPLICATION_CREDENTIALS=" + googleKey, "GCE_METADATA_HOST=" + strings.TrimPrefix(tokenURL, "http://"),
		"AZURE_TOKEN_CREDENTIALS=EnvironmentCredential", "AZURE_STORAGE_ACCOUNT=", "AZURE_STORAGE_CONNECTION_STRING=",
	}
}

func TestALoadFromEachDialect(t *testing.T) {
	t.Parallel()
	model := synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 2, Seed: 1})
	for place, dialect := range map[string]s3stub.Fault{"gs://": origintest.AsGCS(), "az://account/": origintest.AsAzure} {
		server := newOrigin(t)
		server.PutModel("m", model)
		server.SetFault(dialect)
		serve(t, server, "--source", place+s3stub.Bucket+"?anonymous&endpoint="+server.URL).mustReadModel("m", model)
	}
}
