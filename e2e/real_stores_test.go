//go:build real

package e2e

// One daemon before SeaweedFS, MinIO, Azurite, fake-gcs-server and a share.

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
	storage "google.golang.org/api/storage/v1"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/az"
	"stoke.dev/stoke/internal/origin/gs"
	"stoke.dev/stoke/internal/origin/origintest"
	s3source "stoke.dev/stoke/internal/origin/s3"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const minioKey, minioSecret = "miniokeyid", "miniosecretkey"

var azureKey = base64.StdEncoding.EncodeToString([]byte("the key of an account"))

// A realStore is a bucket or a container, and the means to change it.
type realStore struct {
	origintest.Subject
	url string // For --source.
}

// startUntil runs cmd until the test ends. It returns once setUp has succeeded.
func startUntil(t *testing.T, cmd *exec.Cmd, setUp func() error) {
	t.Helper()
	process, err := child.Start(cmd)
	check(t, err)
	t.Cleanup(process.Kill)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var last error
	err = process.Ready(ctx, func() bool {
		time.Sleep(50 * time.Millisecond)
		last = setUp()
		return last == nil
	})
	if err != nil {
		t.Fatalf("%v; the last try gave %v", err, last)
	}
}

// startVersionedMinIO gives a bucket in a region that no setting names. Its keys are the profile minio.
func startVersionedMinIO(t *testing.T) realStore {
	dir, address := scratch(t), fmt.Sprint("127.0.0.1:", freePort(t))
	cmd := exec.Command(needProgram(t, "minio", fromTools), "server", dir+"/data", "--address", address, "--certs-dir", dir)
	cmd.Env = child.Environ("HOME="+dir, "MINIO_ROOT_USER="+minioKey, "MINIO_ROOT_PASSWORD="+minioSecret, "MINIO_SITE_REGION=eu-north-1",
		"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off")
	endpoint, bucket := "http://"+address, aws.String("kept")
	client := s3.New(s3.Options{
		BaseEndpoint: &endpoint, UsePathStyle: true, Region: "eu-north-1", Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider(minioKey, minioSecret, ""),
	})
	startUntil(t, cmd, func() error {
		_, err := client.CreateBucket(t.Context(), &s3.CreateBucketInput{Bucket: bucket})
		return err
	})
	enabled := &types.VersioningConfiguration{Status: types.BucketVersioningStatusEnabled}
	_, err := client.PutBucketVersioning(t.Context(), &s3.PutBucketVersioningInput{Bucket: bucket, VersioningConfiguration: enabled})
	check(t, err)
	source, err := s3source.New(t.Context(), *bucket, "team", s3source.Options{Endpoint: endpoint, Profile: "minio"})
	check(t, err)
	return realStore{url: "s3://kept/team?profile=minio&endpoint=" + endpoint, Subject: origintest.Subject{
		Source: source,
		Put: func(key string, data []byte) {
			_, err := client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: bucket, Key: aws.String("team/" + key), Body: bytes.NewReader(data)})
			check(t, err)
		},
		Delete: func(key string) {
			_, err := client.DeleteObject(t.Context(), &s3.DeleteObjectInput{Bucket: bucket, Key: aws.String("team/" + key)})
			check(t, err)
		},
	}}
}

func startAzurite(t *testing.T) realStore {
	port := fmt.Sprint(freePort(t))
	cmd := exec.Command(needProgram(t, "azurite-blob", fromTools), "--blobHost", "127.0.0.1", "--blobPort", port,
		"--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent")
	cmd.Dir = scratch(t)
	cmd.Env = child.Environ("AZURITE_ACCOUNTS=account:" + azureKey)
	endpoint := "http://127.0.0.1:" + port + "/account"
	key, err := azblob.NewSharedKeyCredential("account", azureKey)
	check(t, err)
	once := &azblob.ClientOptions{}
	once.Retry.MaxRetries = -1
	client, err := azblob.NewClientWithSharedKeyCredential(endpoint, key, once)
	check(t, err)
	startUntil(t, cmd, func() error {
		_, err := client.CreateContainer(t.Context(), "models", nil)
		return err
	})
	return realStore{url: "az://account/models/team?endpoint=" + endpoint, Subject: origintest.Subject{
		Source: az.New("account", "models", "team", az.Options{Endpoint: endpoint}),
		Put: func(key string, data []byte) {
			_, err := client.UploadBuffer(t.Context(), "models", "team/"+key, data, nil)
			check(t, err)
		},
		Delete: func(key string) {
			_, err := client.DeleteBlob(t.Context(), "models", "team/"+key, nil)
			check(t, err)
		},
	}}
}

// startFakeGCS gives a bucket that keeps no old generation, and one that does. The server checks no token.
func startFakeGCS(t *testing.T) (plain, versioned realStore) {
	port := fmt.Sprint(freePort(t))
	cmd := exec.Command(needProgram(t, "fake-gcs-server", fromTools),
		"-host", "127.0.0.1", "-port", port, "-scheme", "http", "-backend", "memory", "-log-level", "error")
	endpoint := "http://127.0.0.1:" + port
	api, err := storage.NewService(t.Context(), option.WithHTTPClient(http.DefaultClient), option.WithEndpoint(endpoint+"/storage/v1/"))
	check(t, err)
	create := func(name string, keeps bool) error {
		_, err := api.Buckets.Insert("test", &storage.Bucket{Name: name, Versioning: &storage.BucketVersioning{Enabled: keeps}}).Do()
		return err
	}
	startUntil(t, cmd, func() error { return create("plain", false) })
	check(t, create("kept", true))
	store := func(bucket string) realStore {
		return realStore{url: "gs://" + bucket + "/team?endpoint=" + endpoint, Subject: origintest.Subject{
			Source: gs.New(bucket, "team", gs.Options{Endpoint: endpoint}),
			Put: func(key string, data []byte) {
				_, err := api.Objects.Insert(bucket, &storage.Object{Name: "team/" + key}).Media(bytes.NewReader(data), googleapi.ChunkSize(0)).Do()
				check(t, err)
			},
			Delete: func(key string) { check(t, api.Objects.Delete(bucket, "team/"+key).Do()) },
		}}
	}
	return store("plain"), store("kept")
}

func (s realStore) putContent(t *testing.T, key string, c synth.Content) {
	data, err := io.ReadAll(c.Reader())
	check(t, err)
	s.Put(key, data)
}

// storeKeys are the credentials of all the stores, right and wrong.
type storeKeys struct {
	dir     string
	env     []string
	secrets []string
}

const wrongSecret = "d3JvbmdzZWNyZXQ="

// useStoreKeys puts the right ones in this process's environment too.
func useStoreKeys(t *testing.T) storeKeys {
	tokens := httptest.NewServer(http.HandlerFunc(grantToken))
	t.Cleanup(tokens.Close)
	dir := scratch(t)
	const profile = "[%s]\naws_access_key_id = %s\naws_secret_access_key = %s\n"
	profiles := fmt.Sprintf(profile+profile, "minio", minioKey, minioSecret, "stale", minioKey, wrongSecret)
	check(t, os.WriteFile(dir+"/aws", []byte(profiles), 0o600))
	check(t, os.WriteFile(dir+"/stale-azure", []byte(wrongSecret), 0o600))
	keys := storeKeys{dir: dir, secrets: []string{"stoketestsecret", minioKey, minioSecret, azureKey, googleToken, wrongSecret}}
	for file, tokenURL := range map[string]string{"/google": tokens.URL, "/stale-google": tokens.URL + "/revoked"} {
		private := origintest.WriteGoogleKey(t, dir+file, tokenURL)
		keys.secrets = append(keys.secrets, strings.Split(private, "\n")[2])
	}
	keys.env = slices.Concat(s3stub.Env, cloudEnv(dir+"/google", tokens.URL))
	keys.env = append(keys.env, "AWS_SHARED_CREDENTIALS_FILE="+dir+"/aws", "AZURE_STORAGE_KEY="+azureKey)
	for _, setting := range keys.env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	return keys
}

func TestRealStores(t *testing.T) {
	keys := useStoreKeys(t)
	minio, azurite := startVersionedMinIO(t), startAzurite(t)
	gcs, versionedGCS := startFakeGCS(t)

	for name, store := range map[string]realStore{"Azurite": azurite, "fake-gcs-server": gcs} {
		t.Run(name+" conforms", func(t *testing.T) {
			origintest.Run(t, store.Subject)
			checkChecksum(t, store)
		})
	}
	for name, store := range map[string]realStore{"MinIO": minio, "fake-gcs-server": versionedGCS} {
		t.Run(name+" keeps old revisions", func(t *testing.T) {
			origintest.RunHistory(t, store.Subject)
			checkOldRevisions(t, keys, store)
		})
	}
	t.Run("one daemon serves them all", func(t *testing.T) {
		checkOneDaemon(t, keys, map[string]realStore{"minio": minio, "azure": azurite, "google": gcs})
	})
}

func checkChecksum(t *testing.T, store realStore) {
	store.Put("summed/w", []byte("weights"))
	for e, err := range store.Source.List(t.Context(), "summed") {
		check(t, err)
		sum, err := store.Source.Checksum(t.Context(), origin.Object{Key: "summed/w", Version: e.Version, Size: e.Size})
		if err != nil || sum == nil {
			t.Fatalf("the checksum is %v, %v", sum, err)
		}
		h := sum.New(e.Size)
		fmt.Fprint(h, "weights")
		if !sum.Matches(h) {
			t.Errorf("the checksum is %+v", sum)
		}
	}
}

func checkOldRevisions(t *testing.T, keys storeKeys, store realStore) {
	n := newNode(t, "", "--source", store.url, "--prefetch", "off")
	n.env = append(n.env, keys.env...)
	old, dropped := synth.Noise(10*MiB, 1), synth.Noise(MiB, 2)
	store.Put("rolled/config.json", []byte("{}"))
	store.putContent(t, "rolled/w.bin", old)
	store.putContent(t, "rolled/sub/dropped", dropped)
	n.start().mustRead("rolled/config.json", text("{}"))
	first := n.model("rolled").Revision

	store.putContent(t, "rolled/w.bin", synth.Noise(10*MiB, 3))
	store.Delete("rolled/sub/dropped")
	n.mustRead("rolled@"+first+"/w.bin", old)
	n.mustRead("rolled@"+first+"/sub/dropped", dropped)
	n.run("pull", "rolled")
	second := n.model("rolled").Revision
	store.Put("rolled/config.json", []byte("{ }"))

	names, err := catalog.Open(catalog.Options{
		Roots: []catalog.Root{{Source: store.Source}}, Patience: time.Minute, File: t.TempDir() + "/db", Log: slog.Default(),
	})
	check(t, err)
	defer names.Close()
	for revision, files := range map[string]int{first: 3, second: 2} {
		if m := names.FindPast(t.Context(), "rolled", revision[:8]); m == nil || m.Revision != revision || len(m.Files) != files {
			t.Errorf("the history has %+v for %s", m, revision)
		}
	}

	for _, digits := range []string{first[:8], first} {
		newcomer := newNode(t, "", "--source", store.url)
		newcomer.env = append(newcomer.env, keys.env...)
		newcomer.start().run("use", "rolled@"+digits)
		newcomer.mustRead("rolled/w.bin", old)
		newcomer.mustRead("rolled/sub/dropped", dropped)
	}
}

func checkOneDaemon(t *testing.T, keys storeKeys, stores map[string]realStore) {
	weed, share := startSeaweed(t), scratch(t)
	stores["weed"] = realStore{url: "s3://" + s3stub.Bucket, Subject: origintest.Subject{
		Put: func(key string, data []byte) { weed.put(key, bytes.NewReader(data)) },
	}}
	check(t, os.Mkdir(share+"/llama", 0o755))
	stores["share"] = realStore{url: "file://" + share, Subject: origintest.Subject{
		Put: func(key string, data []byte) { check(t, os.WriteFile(share+"/"+key, data, 0o644)) },
	}}
	n := newNode(t, weed.url, "--log-level", "debug")
	n.env = append(n.env, keys.env...)
	models := map[string]synth.Model{}
	for name, store := range stores {
		models[name] = synth.Llama(synth.Spec{Size: 20 * MiB, Shards: 2, Seed: uint64(len(models))})
		for file, content := range models[name] {
			store.putContent(t, "llama/"+file, content)
		}
		n.flags = append(n.flags, "--source", name+"="+store.url)
	}
	wrong := map[string]struct{ url, fix string }{
		"stale-minio":  {strings.Replace(stores["minio"].url, "=minio", "=stale", 1), "aws_secret_access_key in the profile"},
		"stale-azure":  {stores["azure"].url + "&credentials-file=" + keys.dir + "/stale-azure", "credentials-file"},
		"stale-google": {stores["google"].url + "&credentials-file=" + keys.dir + "/stale-google", "credentials-file"},
	}
	for name, source := range wrong {
		n.flags = append(n.flags, "--source", name+"="+source.url)
	}

	n.start()
	for name, model := range models {
		n.mustReadModel(name+"/llama", model)
		n.run("verify", name+"/llama")
	}
	status, err := json.Marshal(n.status())
	check(t, err)
	said := string(status) + n.run("status")
	for name, source := range wrong {
		place, _, _ := strings.Cut(source.url, "?")
		n.fails(1, []string{"pull", name + "/llama"}, place, source.fix)
		_, failure, _ := n.try("pull", name+"/llama")
		said += failure
		eventually(t, "the log names "+name, func() bool { return n.logged("source="+name) > 0 })
	}
	said += n.process.Log()
	for _, secret := range keys.secrets {
		if strings.Contains(said, secret) {
			t.Errorf("%s appears in:\n%s", secret, said)
		}
	}
}
