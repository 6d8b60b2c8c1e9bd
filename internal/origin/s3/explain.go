package s3

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"stoke.dev/stoke/internal/origin"
)

// The permissions that Stoke needs.
const (
	listAction = "s3:ListBucket"
	getAction  = "s3:GetObject"
)

var expectedRegion = regexp.MustCompile(`expecting '([a-z0-9-]+)'`)

// explain is the one place where an SDK error becomes a cause and a fix. It
// quotes no server message, since those can repeat keys and tokens.
func (s *Source) explain(ctx context.Context, err error, action, key string) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s: %w", s.where(key), context.Cause(ctx))
	}
	fail := func(final bool, format string, args ...any) *origin.Error {
		return &origin.Error{Final: final, Cause: s.where(key) + ": " + fmt.Sprintf(format, args...)}
	}
	if errors.Is(err, errNoCredentials) {
		s.keys.reload(ctx)
		return fail(false, "found no usable AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role, or pass --s3-anonymous for a public bucket")
	}
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fail(true, "%v; check --s3-endpoint, or name its authority in AWS_CA_BUNDLE", bad)
	}
	reply, ok := errors.AsType[*smithyhttp.ResponseError](err)
	if !ok || reply.HTTPStatusCode() == 0 {
		if sent, ok := errors.AsType[*url.Error](err); ok {
			err = sent.Err
		}
		return fail(false, "cannot reach the server (%v); check --s3-endpoint, --s3-region and the network", err)
	}

	status, header := reply.HTTPStatusCode(), reply.Response.Header
	region, code := header.Get("X-Amz-Bucket-Region"), ""
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		code = api.ErrorCode()
		if m := expectedRegion.FindStringSubmatch(api.ErrorMessage()); m != nil {
			region = cmp.Or(region, m[1])
		}
	}
	switch {
	case code == "NoSuchBucket":
		return fail(true, "there is no bucket %q; check its name in --source", s.bucket)
	case status == http.StatusMovedPermanently || code == "AuthorizationHeaderMalformed" || code == "IllegalLocationConstraintException":
		return fail(true, "the bucket is not in region %s; pass --s3-region %s", s.region, cmp.Or(region, "with the bucket's region"))
	case action == getAction && (code == "NoSuchKey" || status == http.StatusPreconditionFailed || status == http.StatusRequestedRangeNotSatisfiable):
		return origin.ErrChanged
	case code == "InvalidObjectState":
		return fail(true, "the object is archived and needs restoring; restore it (aws s3api restore-object) and read it again")
	case strings.HasPrefix(code, "ExpiredToken") || code == "TokenRefreshRequired":
		s.keys.reload(ctx)
		return fail(false, "the credentials have expired; renew them, and Stoke will pick them up")
	case code == "InvalidAccessKeyId" || code == "InvalidToken":
		return fail(!s.keys.reload(ctx), "the server does not know the access key (%s); check AWS_ACCESS_KEY_ID or the profile", code)
	case code == "SignatureDoesNotMatch":
		return fail(!s.keys.reload(ctx), "the secret key is wrong (%s); check AWS_SECRET_ACCESS_KEY or the profile", code)
	case code == "RequestTimeTooSkewed":
		return fail(false, "this machine's clock is too far from the server's; set the time")
	case status == http.StatusForbidden || status == http.StatusUnauthorized:
		if s.keys == nil {
			return fail(true, "access denied; drop --s3-anonymous, or grant everyone %s on it", action)
		}
		return fail(!s.keys.reload(ctx), "access denied; check the credentials, and grant them %s on it", action)
	case status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests:
		e := fail(false, "the server is throttling requests (HTTP %d); it should pass, or else lower --max-connections", status)
		seconds, _ := strconv.Atoi(header.Get("Retry-After"))
		e.Busy, e.After = true, time.Duration(min(seconds, 300))*time.Second
		return e
	case status >= 500 || status == http.StatusRequestTimeout || code == "RequestTimeout":
		return fail(false, "the server failed (HTTP %d %s); check its health", status, code)
	default: // A listing cut off in mid-body also arrives here, as a 200.
		return fail(status >= 300, "the answer (HTTP %d %s) is not S3's; check that --s3-endpoint names the S3 API", status, code)
	}
}
