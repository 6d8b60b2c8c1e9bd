package s3

// How an SDK error becomes a cause and a fix. A server's words can repeat keys and
// tokens, so they go through keyring.quote.

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"stoke.dev/stoke/internal/origin"
)

// The permissions that Stoke needs.
const (
	listAction = "s3:ListBucket"
	getAction  = "s3:GetObject"

	listVersionsAction = "s3:ListBucketVersions" // Only for old revisions.
)

const maxPause = 5 * time.Minute

// settingNames are what advice calls the settings of one source.
type settingNames struct{ endpoint, anonymous, profile, accessKey, secretKey string }

func namesOf(opts Options) settingNames {
	names := settingNames{
		endpoint: "--s3-endpoint", anonymous: "--s3-anonymous", profile: "AWS_PROFILE",
		accessKey: "AWS_ACCESS_KEY_ID or the profile", secretKey: "AWS_SECRET_ACCESS_KEY or the profile",
	}
	if opts.OwnEndpoint {
		names.endpoint = "the source's endpoint"
	}
	if opts.OwnAnonymous {
		names.anonymous = "the source's anonymous"
	}
	if opts.Profile != "" {
		names.profile = fmt.Sprintf("the profile %q", opts.Profile)
		names.accessKey = "aws_access_key_id in " + names.profile
		names.secretKey = "aws_secret_access_key in " + names.profile
	}
	return names
}

// A refusal is what a server answered. Its status is zero if none did.
type refusal struct {
	status        int
	code, message string
	response      *http.Response
}

func refusalOf(err error) (r refusal) {
	if reply, ok := errors.AsType[*smithyhttp.ResponseError](err); ok {
		r.status = reply.HTTPStatusCode()
		r.response = reply.Response.Response
	}
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		r.code = api.ErrorCode()
		r.message = api.ErrorMessage()
	}
	return r
}

func (r refusal) denied() bool {
	return r.status == http.StatusForbidden || r.status == http.StatusUnauthorized
}

func (r refusal) gone() bool {
	return r.code == "NoSuchKey" || r.code == "NoSuchVersion" || r.status == http.StatusRequestedRangeNotSatisfiable
}

func (r refusal) expired() bool {
	return strings.HasPrefix(r.code, "ExpiredToken") || r.code == "TokenRefreshRequired"
}

func (r refusal) throttled() bool {
	return r.status == http.StatusTooManyRequests || r.status == http.StatusServiceUnavailable && r.code == "SlowDown"
}

func (r refusal) delay() time.Duration {
	return min(origin.Delay(r.response.Header.Get("Retry-After"), time.Now()), maxPause)
}

// explains reports whether the message says more than the code and the status do.
func (r refusal) explains() bool {
	plain := strings.NewReplacer(" ", "", ".", "")
	repeats := func(text string) bool { return strings.EqualFold(plain.Replace(text), plain.Replace(r.message)) }
	return !slices.ContainsFunc([]string{"", "UnknownError", r.code, http.StatusText(r.status)}, repeats)
}

// pointsTo gives the server that the endpoint redirected to, or "". See checkRedirect
// for those that are followed.
func (r refusal) pointsTo() string {
	next, err := r.response.Location()
	if err == nil && r.status/100 == 3 {
		return origin.Server(next)
	}
	if sent := r.response.Request; sent != nil && sent.Response != nil && r.denied() {
		return origin.Server(sent.URL)
	}
	return ""
}

// blamesKeys reports whether other keys might be accepted.
func blamesKeys(err error) bool {
	if _, none := errors.AsType[keysError](err); none {
		return true
	}
	r := refusalOf(err)
	archived := r.code == "InvalidObjectState"
	lacksPermission := r.denied() && !archived
	return r.expired() || r.code == "InvalidToken" || lacksPermission
}

func (s *Source) explain(ctx context.Context, err error, action, key string) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s: %w", s.where(key), context.Cause(ctx))
	}
	r := refusalOf(err)
	noKeys, keyless := errors.AsType[keysError](err)
	untrusted, insecure := errors.AsType[*tls.CertificateVerificationError](err)
	redirect, unfollowed := errors.AsType[*origin.Error](err)
	var e *origin.Error
	switch {
	case keyless:
		e = passing("%s", s.explainKeys(noKeys.error))
	case unfollowed:
		e = final("%s; check %s", redirect.Cause, s.settings.endpoint)
	case insecure:
		e = final("%v; check %s, or name its authority in AWS_CA_BUNDLE", untrusted, s.settings.endpoint)
	case r.status == 0:
		e = passing("cannot reach the server (%v); check %s, the region and the network", origin.WithoutURL(err), s.settings.endpoint)
	case action == getAction && r.gone():
		return origin.ErrChanged
	default:
		e = s.explainRefusal(r, action)
	}
	e.Cause = s.where(key) + ": " + e.Cause
	return e
}

func final(format string, args ...any) *origin.Error {
	return &origin.Error{Final: true, Cause: fmt.Sprintf(format, args...)}
}

func passing(format string, args ...any) *origin.Error {
	return &origin.Error{Cause: fmt.Sprintf(format, args...)}
}

func (s *Source) explainRefusal(r refusal, action string) *origin.Error {
	answer := strings.TrimSpace(fmt.Sprintf("HTTP %d %.64s", r.status, r.code))
	if r.explains() {
		answer += ": " + s.keys.quote(r.message)
	}
	switch {
	case r.code == "NoSuchBucket":
		return final("there is no bucket %q; check its name in --source", s.bucket)
	case r.pointsTo() != "":
		return final("the endpoint points to %s (%s); give that as %s", r.pointsTo(), answer, s.settings.endpoint)
	case r.status == http.StatusMovedPermanently, r.code == "AuthorizationHeaderMalformed", r.code == "IllegalLocationConstraintException":
		return final("the server refuses the region %s (%s); check %s, and give the bucket's region as the source's region or --s3-region",
			*s.region.Load(), answer, s.settings.endpoint)
	case r.code == "InvalidObjectState":
		return final("the object is archived and needs restoring; restore it (aws s3api restore-object) and read it again")
	case r.expired():
		return passing("the credentials have expired; renew them, and Stoke will pick them up")
	case r.code == "InvalidAccessKeyId" || r.code == "InvalidToken":
		return final("the server does not know the access key (%s); check %s", r.code, s.settings.accessKey)
	case r.code == "SignatureDoesNotMatch":
		return final("the secret key is wrong (%s); check %s", r.code, s.settings.secretKey)
	case r.code == "RequestTimeTooSkewed":
		return passing("this machine's clock is too far from the server's; set the time")
	case r.denied() && s.keys == nil:
		return final("access denied (%s); drop %s, or grant everyone %s on it", answer, s.settings.anonymous, action)
	case r.denied() && r.explains():
		return final("access denied (%s); change the credentials, or the policy that refuses them", answer)
	case r.denied():
		return final("access denied (%s); check the credentials, and grant them %s on it", answer, action)
	case r.throttled():
		e := passing("the server is throttling requests (%s); it should pass, or else lower --max-connections", answer)
		e.Busy = true
		e.After = r.delay()
		return e
	case r.status == http.StatusServiceUnavailable:
		e := passing("the server is unavailable (%s); check its health", answer)
		e.Busy = true
		e.Outage = true
		e.After = r.delay()
		return e
	case r.status >= 500 || r.status == http.StatusRequestTimeout || r.code == "RequestTimeout":
		return passing("the server failed (%s); check its health", answer)
	case r.status < 300: // A listing that was cut off in mid-body.
		return passing("the answer (%s) is not S3's; check that %s names the S3 API", answer, s.settings.endpoint)
	case r.explains():
		return final("the server refuses the request (%s); put that right at the server", answer)
	default:
		return final("the answer (%s) is not S3's; check that %s names the S3 API", answer, s.settings.endpoint)
	}
}

// explainKeys says why the credential chain failed.
func (s *Source) explainKeys(err error) string {
	if strings.Contains(err.Error(), "no EC2 IMDS role found") { // That is the chain's last link.
		return "found no usable AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role, " +
			"or pass --s3-anonymous for a public bucket"
	}
	if _, ok := errors.AsType[*processcreds.ProviderError](err); ok { // Its text may hold what the process printed.
		outcome := "gave no credentials"
		if exit, ok := errors.AsType[*exec.ExitError](err); ok {
			outcome = "ended with " + exit.String()
		}
		return "the profile's credential_process " + outcome + "; run it by hand to see why"
	}
	cause := origin.WithoutURL(err).Error()
	if r := refusalOf(err); r.code != "" {
		cause = r.code + ": " + r.message
	}
	from := "AWS credentials"
	if call, ok := errors.AsType[*smithy.OperationError](err); ok {
		from += " by " + call.Service() + " " + call.Operation()
	}
	return fmt.Sprintf("cannot get %s (%s); check the role and its token, or the profile", from, s.keys.quote(cause))
}
