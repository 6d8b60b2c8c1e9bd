package s3

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
)

// reloadEvery spaces out walks of the credential chain. Requests refused in
// between were signed before the last walk, and share its result.
const reloadEvery = time.Second

var errNoCredentials = errors.New("no AWS credentials")

// A keyring is the SDK's credential chain, walked again when the server refuses
// its keys. The SDK itself reads a credentials file only once.
type keyring struct {
	load func(context.Context) (aws.Config, error)

	mu       sync.Mutex // Guards the fields below.
	provider aws.CredentialsProvider
	reloaded time.Time
	rotated  bool // Whether the last reload found other keys.
}

// Retrieve implements aws.CredentialsProvider.
func (k *keyring) Retrieve(ctx context.Context) (aws.Credentials, error) {
	k.mu.Lock()
	provider := k.provider
	k.mu.Unlock()
	keys, err := provider.Retrieve(ctx)
	if err != nil {
		return keys, errors.Join(errNoCredentials, err)
	}
	return keys, nil
}

// reload reports whether there are new keys to try.
func (k *keyring) reload(ctx context.Context) bool {
	if k == nil {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Since(k.reloaded) < reloadEvery {
		return k.rotated
	}
	k.rotated = false
	defer func() { k.reloaded = time.Now() }()
	cfg, err := k.load(ctx)
	if err != nil {
		return false
	}
	fresh, err := cfg.Credentials.Retrieve(ctx)
	if err != nil {
		return false
	}
	old, _ := k.provider.Retrieve(ctx) // No keys at all also differ from the fresh ones.
	k.provider = cfg.Credentials
	k.rotated = old.AccessKeyID != fresh.AccessKeyID || old.SecretAccessKey != fresh.SecretAccessKey || old.SessionToken != fresh.SessionToken
	return k.rotated
}
