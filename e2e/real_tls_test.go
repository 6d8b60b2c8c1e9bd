//go:build real

package e2e

// Real servers over TLS: nginx, which chooses HTTP/2 if it may, and MinIO.

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/hf"
	"stoke.dev/stoke/internal/origin/origintest"
	s3source "stoke.dev/stoke/internal/origin/s3"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const nginxConfig = `daemon off; master_process off; pid %[1]s/pid; error_log stderr;
events {}
http {
	access_log off;
	client_body_temp_path %[1]s/body; proxy_temp_path %[1]s/proxy;
	fastcgi_temp_path %[1]s/fastcgi; uwsgi_temp_path %[1]s/uwsgi; scgi_temp_path %[1]s/scgi;
	server {
		listen 127.0.0.1:%[2]d ssl http2;
		ssl_certificate %[3]s; ssl_certificate_key %[4]s;
		location / { proxy_pass %[5]s; proxy_set_header Host $http_host; proxy_http_version 1.1; }
	}
}`

// startTLSServer runs cmd until the test ends. It returns once ready accepts an answer from url.
func startTLSServer(t *testing.T, cmd *exec.Cmd, url string, ready func(*http.Response) bool) {
	t.Helper()
	process, err := child.Start(cmd)
	check(t, err)
	t.Cleanup(process.Kill)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	check(t, process.Ready(ctx, func() bool {
		time.Sleep(50 * time.Millisecond)
		resp, err := http.Get(url)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		return ready(resp)
	}))
}

// behindNginx gives the URL of a front for a plain server. The test must have called origintest.Trust.
func behindNginx(t *testing.T, upstream string) string {
	t.Helper()
	dir, port := scratch(t), freePort(t)
	certFile, keyFile := origintest.Certificate(t)
	upstream = strings.Replace(upstream, "localhost", "127.0.0.1", 1)
	check(t, os.WriteFile(dir+"/nginx.conf", fmt.Appendf(nil, nginxConfig, dir, port, certFile, keyFile, upstream), 0o600))
	cmd := exec.Command(needProgram(t, "nginx", "the nginx package"), "-p", dir, "-c", dir+"/nginx.conf", "-e", "stderr")
	url := fmt.Sprint("https://127.0.0.1:", port)
	startTLSServer(t, cmd, url, func(resp *http.Response) bool {
		if resp.ProtoMajor != 2 {
			t.Fatalf("nginx chose %s", resp.Proto)
		}
		return true
	})
	return url
}

// hubBehindNginx gives a Hub, and the URL at which both it and its files come through nginx.
func hubBehindNginx(t *testing.T) (*hubstub.Hub, string) {
	hub := hubstub.Start(t)
	front := behindNginx(t, hub.URL)
	hub.Set(hubstub.Settings{PageSize: 3, PageHost: front, FilesHost: behindNginx(t, hub.FilesURL), Xet: true})
	return hub, front
}

// startMinIO gives a server that speaks TLS itself. The test must have called origintest.Trust.
func startMinIO(t *testing.T) *seaweed {
	t.Helper()
	certFile, _ := origintest.Certificate(t)
	dir, address := scratch(t), fmt.Sprint("127.0.0.1:", freePort(t))
	cmd := exec.Command(needProgram(t, "minio", fromTools), "server", dir+"/data", "--address", address, "--certs-dir", filepath.Dir(certFile))
	cmd.Env = child.Environ("HOME="+dir, "MINIO_ROOT_USER=stoketest", "MINIO_ROOT_PASSWORD=stoketestsecret",
		"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off")
	s := &seaweed{t: t, url: "https://" + address}
	s.client = s3.New(s3.Options{
		BaseEndpoint: &s.url, UsePathStyle: true, Region: "us-east-1", Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider("stoketest", "stoketestsecret", ""),
	})
	startTLSServer(t, cmd, s.url+"/minio/health/ready", func(*http.Response) bool {
		_, err := s.client.CreateBucket(t.Context(), &s3.CreateBucketInput{Bucket: aws.String(s3stub.Bucket)})
		return err == nil
	})
	return s
}

// conformS3 writes to the server, and reads from endpoint.
func conformS3(t *testing.T, server *seaweed, endpoint string) {
	for _, setting := range s3stub.Env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	source, err := s3source.New(t.Context(), s3stub.Bucket, "suite", s3source.Options{Endpoint: endpoint, Patience: time.Minute})
	check(t, err)
	origintest.Run(t, origintest.Subject{
		Source: source,
		Put:    func(key string, data []byte) { server.put("suite/"+key, bytes.NewReader(data)) },
		Delete: func(key string) {
			in := &s3.DeleteObjectInput{Bucket: aws.String(s3stub.Bucket), Key: aws.String("suite/" + key)}
			_, err := server.client.DeleteObject(t.Context(), in)
			check(t, err)
		},
	})
}

// oneRepo shows org/m as a whole source. Each call has a new one behind it, since a
// link outlives its commit and still gives that commit's bytes.
type oneRepo struct {
	origin.Source
	open func() *hf.Source
}

func (r oneRepo) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return r.open().List(ctx, path.Join("m", dir))
}

func (r oneRepo) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	obj.Key = "m/" + obj.Key
	return r.open().Read(ctx, obj, off, n)
}

func conformHub(t *testing.T) {
	t.Setenv("HF_TOKEN", hubstub.Token)
	hub, front := hubBehindNginx(t)
	files, last := synth.Model{}, ""
	commit := func() {
		hub.Squash(last)
		last = hub.Commit("org/m", "main", files)
	}
	open := func() *hf.Source {
		source, err := hf.New(front, "org", time.Minute)
		check(t, err)
		return source
	}
	origintest.Run(t, origintest.Subject{
		Source: oneRepo{open(), open},
		Put: func(key string, data []byte) {
			files[key] = synth.Bytes(data)
			commit()
		},
		Delete: func(key string) {
			delete(files, key)
			commit()
		},
	})
}

func TestRealServersOverTLS(t *testing.T) {
	origintest.Trust(t)
	t.Run("SeaweedFS behind nginx", func(t *testing.T) {
		server := startSeaweed(t)
		conformS3(t, server, behindNginx(t, server.url))
	})
	t.Run("the Hub behind nginx", conformHub)
	t.Run("MinIO", func(t *testing.T) {
		server, file := startMinIO(t), synth.Noise(20*MiB, 1)
		conformS3(t, server, server.url)
		server.put("m/w", io.NewSectionReader(file, 0, file.Size))
		certFile, _ := origintest.Certificate(t)
		n := newNode(t, server.url)
		n.env = append(n.env, "SSL_CERT_FILE=")
		n.fails(1, []string{"serve"}, "certificate", "AWS_CA_BUNDLE")
		n.env = append(n.env, "AWS_CA_BUNDLE="+certFile)
		n.start().run("pull", "m")
		n.mustRead("m/w", file)
	})
}

func TestRealLoaderThroughNginx(t *testing.T) {
	origintest.Trust(t)
	local := scratch(t)
	program(t, "python", "testdata/make_models.py", local)
	loadCold := func(t *testing.T, n *node, name string) {
		program(t, "python", "testdata/same_logits.py", local+"/llama", n.start().path(name))
		n.awaitDisk(name)
		if m, fetched := n.model(name), n.status().Origin.Bytes; m.Checkpoint != "model.safetensors" || fetched < m.TotalBytes {
			t.Errorf("fetched %d bytes for %+v", fetched, m)
		}
	}
	t.Run("s3", func(t *testing.T) {
		server := startSeaweed(t)
		server.upload(local)
		loadCold(t, newNode(t, behindNginx(t, server.url)), "llama")
	})
	t.Run("hf", func(t *testing.T) {
		folder, files := os.DirFS(local+"/llama"), synth.Model{}
		names, err := fs.Glob(folder, "*")
		check(t, err)
		for _, name := range names {
			data, err := fs.ReadFile(folder, name)
			check(t, err)
			files[name] = synth.Bytes(data)
		}
		hub, front := hubBehindNginx(t)
		hub.Commit("org/llama", "main", files)
		loadCold(t, hubNode(t, hub, "--hf-endpoint", front), "org/llama")
	})
}
