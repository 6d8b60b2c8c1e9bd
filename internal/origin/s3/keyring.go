package s3

import (
	"context"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"stoke.dev/stoke/internal/origin"
)

// reloadEvery spaces out walks of the credential chain.
const reloadEvery = time.Second

// A keysError is why the credential chain gave no keys.
type keysError struct{ error }

// A keyring is the SDK's credential chain, walked again when the server refuses
// its keys. The SDK itself reads a credentials file only once. An anonymous source
// has a nil one.
type keyring struct {
	load func(context.Context) (aws.Config, error)

	reloading sync.Mutex // Held for a walk, and guards reloaded.
	reloaded  time.Time

	mu           sync.Mutex // Guards the fields below.
	provider     aws.CredentialsProvider
	rotations    int             // Walks that found other keys.
	last, before aws.Credentials // Those that requests in flight may have.
}

// Retrieve implements aws.CredentialsProvider.
func (k *keyring) Retrieve(ctx context.Context) (aws.Credentials, error) {
	k.mu.Lock()
	provider := k.provider
	k.mu.Unlock()
	keys, err := provider.Retrieve(ctx)
	if err != nil {
		return keys, keysError{err}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if !sameKeys(keys, k.last) {
		k.before = k.last
		k.last = keys
	}
	return keys, nil
}

func sameKeys(a, b aws.Credentials) bool {
	return a.AccessKeyID == b.AccessKeyID && a.SecretAccessKey == b.SecretAccessKey && a.SessionToken == b.SessionToken
}

// edition changes when a walk finds other keys.
func (k *keyring) edition() int {
	if k == nil {
		return 0
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.rotations
}

// renew reports whether there are newer keys than those of the edition refused.
func (k *keyring) renew(ctx context.Context, refused int) bool {
	if k == nil {
		return false
	}
	k.reloading.Lock()
	defer k.reloading.Unlock()
	if k.edition() == refused && time.Since(k.reloaded) >= reloadEvery {
		k.reload(ctx)
		if ctx.Err() == nil { // A walk that was called off proves nothing to other requests.
			k.reloaded = time.Now()
		}
	}
	return k.edition() != refused
}

func (k *keyring) reload(ctx context.Context) {
	cfg, err := k.load(ctx)
	if err != nil {
		return
	}
	fresh, err := cfg.Credentials.Retrieve(ctx)
	if err != nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.provider = cfg.Credentials
	if !sameKeys(fresh, k.last) {
		k.rotations++
	}
}

// A freshSigner keeps nothing between requests. The SDK's own remembers what it derived from a secret
// by the access key's ID, for the rest of the day, and so would never sign with a corrected one.
type freshSigner struct{}

// SignHTTP implements s3.HTTPSignerV4.
func (freshSigner) SignHTTP(ctx context.Context, keys aws.Credentials, r *http.Request,
	payloadHash, service, region string, at time.Time, options ...func(*v4.SignerOptions),
) error {
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true }) // As for all of S3.
	return signer.SignHTTP(ctx, keys, r, payloadHash, service, region, at, options...)
}

// quote is origin.Quote with every secret that a server may have been sent.
func (k *keyring) quote(text string) string {
	if k == nil {
		return origin.Quote(text)
	}
	identity, _ := os.ReadFile(os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE")) // There is often none.
	secrets := []string{strings.TrimSpace(string(identity)), os.Getenv("AWS_CONTAINER_AUTHORIZATION_TOKEN")}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, keys := range []aws.Credentials{k.last, k.before} {
		secrets = append(secrets, keys.SessionToken, keys.SecretAccessKey, keys.AccessKeyID)
	}
	return origin.Quote(text, secrets...)
}

// signed makes a request, and once more if its keys are refused and there are newer
// ones. It does not go on: a role gives new keys each time that it is asked.
func signed[Out any](ctx context.Context, k *keyring, request func() (Out, error)) (Out, error) {
	edition := k.edition()
	out, err := request()
	if blamesKeys(err) && k.renew(ctx, edition) {
		return request()
	}
	return out, err
}
