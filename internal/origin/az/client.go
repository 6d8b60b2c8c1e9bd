package az

// The client, its credentials, and how its errors become a cause and a fix. A server's
// words can repeat a signature, so only its status and code are quoted.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"stoke.dev/stoke/internal/origin"
)

const (
	connectionVar = "AZURE_STORAGE_CONNECTION_STRING"
	keyVar        = "AZURE_STORAGE_KEY"
	sasVar        = "AZURE_STORAGE_SAS_TOKEN"
	fileSetting   = "the source's credentials-file"
)

// A keysError is why there are no credentials. Its text holds none.
type keysError struct{ error }

func (s *Source) open() (*container.Client, error) {
	address := cmp.Or(s.opts.Endpoint, "https://"+s.account+".blob.core.windows.net") + "/" + s.container
	opts := &container.ClientOptions{ClientOptions: azcore.ClientOptions{Transport: s.http, Retry: policy.RetryOptions{MaxRetries: -1}}}
	if s.opts.Anonymous {
		return container.NewClientWithNoCredential(address, opts)
	}
	secret, setting, err := s.findSecret()
	if err != nil {
		return nil, keysError{err}
	}
	if setting == "" {
		return s.openWithIdentity(address, opts)
	}
	if token, err := url.ParseQuery(strings.TrimPrefix(secret, "?")); err == nil && token.Has("sig") {
		return container.NewClientWithNoCredential(address+"?"+token.Encode(), opts)
	}
	key, err := container.NewSharedKeyCredential(s.account, secret)
	if err != nil || secret == "" {
		return nil, keysError{errors.New("it holds neither an account key nor a SAS token")}
	}
	return container.NewClientWithSharedKeyCredential(address, key, opts)
}

// findSecret gives this account's key or SAS token, and the setting that has it. That is "" if none has.
func (s *Source) findSecret() (secret, setting string, err error) {
	if s.opts.CredentialsFile != "" {
		text, err := os.ReadFile(s.opts.CredentialsFile)
		return strings.TrimSpace(string(text)), fileSetting, err
	}
	fields := map[string]string{}
	for field := range strings.SplitSeq(os.Getenv(connectionVar), ";") {
		name, text, _ := strings.Cut(strings.TrimSpace(field), "=")
		fields[name] = text
	}
	if fields["AccountName"] == s.account || strings.Contains(fields["BlobEndpoint"], "//"+s.account+".") {
		return cmp.Or(fields["AccountKey"], fields["SharedAccessSignature"]), connectionVar, nil
	}
	isOurs := cmp.Or(os.Getenv("AZURE_STORAGE_ACCOUNT"), s.account) == s.account
	for _, name := range []string{keyVar, sasVar} {
		if text := strings.TrimSpace(os.Getenv(name)); text != "" && isOurs {
			return text, name, nil
		}
	}
	return "", "", nil
}

func (s *Source) openWithIdentity(address string, opts *container.ClientOptions) (*container.Client, error) {
	if !strings.HasPrefix(address, "https://") {
		return nil, keysError{errors.New("an identity's token needs an https endpoint")}
	}
	client := &http.Client{Transport: s.http.Transport, Timeout: s.opts.Patience}
	chain, err := azidentity.NewDefaultAzureCredential(&azidentity.DefaultAzureCredentialOptions{
		ClientOptions: azcore.ClientOptions{Transport: client},
	})
	if err != nil {
		return nil, keysError{errors.New(origin.Quote(err.Error()))}
	}
	return container.NewClient(address, identity{chain}, opts)
}

// An identity marks its failures to get a token.
type identity struct{ azcore.TokenCredential }

func (i identity) GetToken(ctx context.Context, opts policy.TokenRequestOptions) (azcore.AccessToken, error) {
	token, err := i.TokenCredential.GetToken(ctx, opts)
	if err != nil {
		return token, keysError{errors.New(origin.Quote(err.Error(), os.Getenv("AZURE_CLIENT_SECRET")))}
	}
	return token, nil
}

// statusOf is zero if the store gave no refusal.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return refusal.StatusCode
	}
	return 0
}

func blamesKeys(err error) bool {
	_, none := errors.AsType[keysError](err)
	return none || statusOf(err) == http.StatusUnauthorized || statusOf(err) == http.StatusForbidden
}

// isGone reports whether a request about one version found another, or none.
func isGone(err error) bool {
	switch statusOf(err) {
	case http.StatusPreconditionFailed, http.StatusRequestedRangeNotSatisfiable:
		return true
	}
	return bloberror.HasCode(err, bloberror.BlobNotFound)
}

// keysSetting names where this source's credentials come from.
func (s *Source) keysSetting() string {
	_, setting, _ := s.findSecret() // The request has reported any error.
	return cmp.Or(setting, "the machine's Azure identity, or set "+keyVar)
}

func (s *Source) explain(ctx context.Context, err error, key string) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s: %w", s.where(key), context.Cause(ctx))
	}
	var e *origin.Error
	if none, ok := errors.AsType[keysError](err); ok {
		const advice = "found no usable Azure credentials (%v); check %s, or add ?anonymous to the URL of a public container"
		e = &origin.Error{Cause: fmt.Sprintf(advice, none, s.keysSetting())}
	} else if refusal, ok := errors.AsType[*azcore.ResponseError](err); ok {
		e = s.explainRefusal(refusal)
	} else {
		e = origin.Unanswered(err)
	}
	e.Cause = s.where(key) + ": " + e.Cause
	return e
}

func (s *Source) explainRefusal(r *azcore.ResponseError) *origin.Error {
	answer := strings.TrimSpace(fmt.Sprintf("HTTP %d %.64s", r.StatusCode, r.ErrorCode))
	var cause string
	switch code := bloberror.Code(r.ErrorCode); {
	case code == bloberror.ContainerNotFound:
		cause = fmt.Sprintf("there is no container %q; check its name in --source", s.container)
	case code == bloberror.BlobArchived:
		cause = "the blob is archived; rehydrate it (az storage blob set-tier) and read it again"
	case s.opts.Anonymous && (blamesKeys(r) || code == bloberror.ResourceNotFound):
		cause = fmt.Sprintf("access denied (%s); drop the source's anonymous, or make the container public", answer)
	case blamesKeys(r):
		cause = fmt.Sprintf("access denied (%s); check %s; it must be allowed to list and read blobs", answer, s.keysSetting())
	case code == bloberror.ServerBusy: // Azure throttles with a 503.
		return origin.Refused(http.StatusTooManyRequests, r.RawResponse.Header, answer)
	default:
		return origin.Refused(r.StatusCode, r.RawResponse.Header, answer)
	}
	return &origin.Error{Final: true, Cause: cause}
}
