//go:build real

package e2e

// These tests use real servers and loaders. `make test-real` installs them.

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/origin/origintest"
	s3source "stoke.dev/stoke/internal/origin/s3"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const fromTools = "`make test-real`"

// A seaweed is a real S3 server that checks signatures.
type seaweed struct {
	t       *testing.T
	url     string
	client  *s3.Client
	process *child.Process
}

func startSeaweed(t *testing.T) *seaweed {
	t.Helper()
	weed, dir := needProgram(t, "weed", fromTools), scratch(t)
	check(t, os.WriteFile(dir+"/s3.json", []byte(`{"identities": [{"name": "stoke", "actions": ["Admin", "Read", "Write", "List"],
		"credentials": [{"accessKey": "stoketest", "secretKey": "stoketestsecret"}]}]}`), 0o600))
	port := freePort(t)
	cmd := exec.Command(weed, strings.Fields(fmt.Sprintf(`server -dir=%[1]s -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
		-master.peers=none -master.port=%d -volume.port=%d -filer.port=%d -s3 -s3.port=%d -s3.port.iceberg=0 -s3.config=%[1]s/s3.json
		-filer.localSocket=%[1]s/filer.sock -s3.localSocket=%[1]s/s3.sock -master.volumeSizeLimitMB=256 -volume.max=64 -volume.preStopSeconds=0`,
		dir, freePort(t), freePort(t), freePort(t), port))...)
	cmd.Dir = dir
	process, err := child.Start(cmd)
	check(t, err)
	t.Cleanup(process.Kill)
	s := &seaweed{t: t, process: process, url: fmt.Sprint("http://127.0.0.1:", port)}
	s.client = s3.New(s3.Options{
		BaseEndpoint: &s.url, UsePathStyle: true, Region: "us-east-1", Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider("stoketest", "stoketestsecret", ""),
	})
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	check(t, process.Ready(ctx, func() bool {
		time.Sleep(100 * time.Millisecond)
		_, err := s.client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: aws.String(s3stub.Bucket)})
		return err == nil
	}))
	// It takes objects only some seconds later, once its volume server has joined.
	bucket, probe := aws.String(s3stub.Bucket), aws.String("probe")
	check(t, process.Ready(ctx, func() bool {
		time.Sleep(100 * time.Millisecond)
		_, err := s.client.PutObject(ctx, &s3.PutObjectInput{Bucket: bucket, Key: probe, Body: synth.Noise(MiB, 1).Reader()})
		return err == nil
	}))
	_, err = s.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: bucket, Key: probe})
	check(t, err)
	return s
}

func (s *seaweed) put(key string, body io.ReadSeeker) {
	s.t.Helper()
	_, err := s.client.PutObject(s.t.Context(), &s3.PutObjectInput{Bucket: aws.String(s3stub.Bucket), Key: &key, Body: body})
	check(s.t, err)
}

func (s *seaweed) upload(dir string) {
	check(s.t, fs.WalkDir(os.DirFS(dir), ".", func(key string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, key))
		s.put(key, bytes.NewReader(data))
		return err
	}))
}

// program runs a loader, offline unless its Hub is a test's, and returns its stdout.
func program(t *testing.T, name string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, needProgram(t, name, fromTools), args...)
	cmd.Env = append(os.Environ(), fmt.Sprint("HF_HUB_OFFLINE=", !strings.HasPrefix(os.Getenv("HF_ENDPOINT"), "http://127.0.0.1:")),
		"HF_HUB_DISABLE_TELEMETRY=1", "PYTHONDONTWRITEBYTECODE=1", "PYTHONPATH=../python")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s%s", name, args, err, out, &stderr)
	}
	return string(out)
}

func TestRealLoadersOnARealServer(t *testing.T) {
	server, local := startSeaweed(t), scratch(t)
	program(t, "python", "testdata/make_models.py", local)
	program(t, "llama-gguf-split", "--split-max-tensors", "12", local+"/gguf/tiny.gguf", local+"/split/tiny")
	server.upload(local)
	n := newNode(t, server.url).start()

	t.Run("transformers", func(t *testing.T) {
		program(t, "python", "testdata/same_logits.py", local+"/llama", n.path("llama"))
		n.awaitDisk("llama")
		if m, fetched := n.model("llama"), n.status().Origin.Bytes; m.Checkpoint != "model.safetensors" || fetched != m.TotalBytes {
			t.Errorf("fetched %d bytes for %+v", fetched, m)
		}
		program(t, "python", "testdata/same_logits.py", local+"/llama", n.path("llama"))
	})
	t.Run("from_pretrained by a Hub id", func(t *testing.T) {
		hub := newNode(t, server.url, "--no-mount", "--hub-alias", "org/name=llama")
		useHub(t, hub.listen(), "")
		hub.start()
		program(t, "python", "testdata/same_logits.py", local+"/llama", "org/name")
	})

	t.Run("attach", func(t *testing.T) {
		n.run("evict", "llama")
		t.Setenv("STOKE_SOCKET", n.socket)
		program(t, "python", "testdata/attach.py", local, n.mount, stoke)
	})
	t.Run("llama.cpp", func(t *testing.T) {
		// On a busy machine it can exit before all is printed. What it did print must still agree.
		complete := func(path string, flags ...string) (out string) {
			for try := 0; try < 5 && !strings.HasSuffix(out, "\n\n"); try++ {
				cut := out
				out = program(t, "llama-completion", append(strings.Fields("--offline -p hello -n 8 --temp 0 -no-cnv -t 2 -m"),
					append([]string{path}, flags...)...)...)
				if !strings.HasPrefix(out, cut) && !strings.HasPrefix(cut, out) {
					t.Errorf("%s gave %q, and then %q", path, cut, out)
				}
			}
			return out
		}
		n.run("evict", "split") // It may be resident.
		want := complete(local + "/gguf/tiny.gguf")
		if len(strings.TrimSpace(want)) <= len("hello") {
			t.Fatalf("the model says only %q", want)
		}
		for _, file := range []string{"gguf/tiny.gguf", "split/tiny-00001-of-00004.gguf"} {
			for _, flag := range []string{"--mmap", "--no-mmap", "--direct-io"} {
				for _, state := range []string{"cold", "warm"} {
					if got := complete(n.path(file), flag); got != want {
						t.Errorf("%s %s %s: got %q; want %q", state, file, flag, got, want)
					}
					n.awaitDisk(filepath.Dir(file))
				}
				n.run("evict", filepath.Dir(file))
			}
		}
	})
	t.Run("inspect agrees with the writers", func(t *testing.T) {
		for _, folder := range []string{"llama", "gguf", "split"} {
			report := scratch(t) + "/inspect.json"
			check(t, os.WriteFile(report, []byte(n.run("inspect", "--json", n.path(folder))), 0o600))
			program(t, "python", "testdata/same_tensors.py", report)
		}
	})
}

func TestRealServer(t *testing.T) {
	server := startSeaweed(t)
	t.Run("conformance", func(t *testing.T) {
		for _, v := range s3stub.Env {
			name, value, _ := strings.Cut(v, "=")
			t.Setenv(name, value)
		}
		source, err := s3source.New(t.Context(), s3stub.Bucket, "suite", s3source.Options{Endpoint: server.url})
		check(t, err)
		origintest.Run(t, origintest.Subject{
			Source: source,
			Put:    func(key string, data []byte) { server.put("suite/"+key, bytes.NewReader(data)) },
			Delete: func(key string) {
				_, err := server.client.DeleteObject(t.Context(), &s3.DeleteObjectInput{
					Bucket: aws.String(s3stub.Bucket),
					Key:    aws.String("suite/" + key),
				})
				check(t, err)
			},
		})
	})
	t.Run("wrong settings", func(t *testing.T) {
		for env, word := range map[string]string{
			"AWS_SECRET_ACCESS_KEY=wrong": "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID=wrong": "AWS_ACCESS_KEY_ID",
			"STOKE_SOURCE=s3://nope": `no bucket "nope"`, "STOKE_S3_ANONYMOUS=yes": "--s3-anonymous",
		} {
			n := newNode(t, server.url)
			n.env = append(n.env, env)
			n.fails(1, []string{"serve"}, word)
		}
	})
	t.Run("behind a proxy that appends to Accept-Encoding", func(t *testing.T) {
		file := synth.Noise(20*MiB, 1)
		server.put("m/w", io.NewSectionReader(file, 0, file.Size))
		target, _ := url.Parse(server.url)
		proxy := httputil.NewSingleHostReverseProxy(target)
		front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Accept-Encoding", r.Header.Get("Accept-Encoding")+",gzip(gfe)")
			proxy.ServeHTTP(w, r)
		}))
		t.Cleanup(front.Close)
		newNode(t, front.URL).start().mustRead("m/w", file)
	})
}

func TestRealPeersRunFromTheirPresets(t *testing.T) {
	for _, name := range []string{"rclone", "s5cmd"} {
		needProgram(t, name, fromTools)
	}
	needProgram(t, "s3fs", "the s3fs package")
	var report bench.Report
	newNode(t, "").runJSON(&report,
		strings.Fields("bench compare --rest 0 --tls --size 32MiB --runs 1 --pattern transformers --peers rclone,s3fs,s5cmd")...)
	for _, r := range report.Results {
		if !r.Checked {
			t.Errorf("got %+v", r)
		}
	}
}

func TestRealLoaderIsTimedFromItsStart(t *testing.T) {
	t.Parallel()
	var report bench.Report
	newNode(t, "").runJSON(&report,
		strings.Fields("bench compare --rest 0 --real-loader python --size 32MiB --runs 1 --state cold --peers s5cmd")...)
	for _, r := range report.Results {
		if r.Pattern != "from_pretrained" || !r.Checked || r.ImportSeconds <= 0 || r.ImportSeconds >= r.Seconds.Median {
			t.Errorf("got %+v", r)
		}
	}
	if len(report.Results) != 2 {
		t.Errorf("%d results", len(report.Results))
	}
}

func TestRealClientImportsAGPUArenaAndOutlivesTheDaemon(t *testing.T) {
	origin, file, driver := newOrigin(t), weightsFile(8*MiB, 1), fakeCUDA(t)
	origin.Put("m/w.safetensors", file)
	n, live := newNode(t, origin.URL), scratch(t)+"/live"
	n.env = append(n.env, driver)
	n.start()
	cmd := exec.Command(needProgram(t, "python", fromTools), "-B", "testdata/attach_cuda.py")
	cmd.Env = append(os.Environ(), driver, "PYTHONPATH=../python", "STOKE_SOCKET="+n.socket, "FAKE_CUDA_LIVE="+live)
	_, err := cmd.StdinPipe()
	check(t, err)
	python, err := child.Start(cmd)
	check(t, err)
	defer python.Kill()
	check(t, python.Ready(t.Context(), func() bool { return strings.Contains(python.Log(), "unmapped") }))
	want := sha256.New()
	_, _ = io.Copy(want, io.NewSectionReader(file, int64(len(file.Head)), 8*MiB))
	if left, _ := os.ReadFile(live); !strings.Contains(python.Log(), fmt.Sprintf("%x", want.Sum(nil))) || string(left) != "0" {
		t.Errorf("it printed %s, and left %s things allocated", python.Log(), left)
	}
	n.kill()
	n.start().awaitResidents("m GPU 1 external")
	python.Kill()
	n.awaitResidents("")
}
