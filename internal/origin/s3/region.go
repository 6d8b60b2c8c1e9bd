package s3

// A server that refuses a region names the right one, which is used from then on.

import (
	"context"
	"net/http"
	"regexp"

	"github.com/aws/aws-sdk-go-v2/service/s3"
)

var (
	expectedRegion = regexp.MustCompile(`expecting '([^']+)'`)
	regionName     = regexp.MustCompile(`^[\w-]{1,63}$`)
)

// ValidRegion reports whether a region can be a part of a host's name.
func ValidRegion(region string) bool { return regionName.MatchString(region) }

// region gives the bucket's region if the refusal names it, or "".
func (r refusal) region() string {
	if r.response == nil || r.status < http.StatusMultipleChoices {
		return ""
	}
	region := r.response.Header.Get("X-Amz-Bucket-Region")
	if m := expectedRegion.FindStringSubmatch(r.message); m != nil && region == "" {
		region = m[1]
	}
	if !ValidRegion(region) {
		return ""
	}
	return region
}

// An operation is a method of the SDK's client.
type operation[In, Out any] = func(context.Context, In, ...func(*s3.Options)) (Out, error)

// send makes a request, and once more if the server names another region or there are newer keys.
func send[In, Out any](ctx context.Context, s *Source, call operation[In, Out], in In) (Out, error) {
	region := *s.region.Load()
	request := func() (Out, error) { return call(ctx, in, func(o *s3.Options) { o.Region = region }) }
	out, err := signed(ctx, s.keys, request)
	named := refusalOf(err).region()
	if named == "" || named == region {
		return out, err
	}
	region = named
	s.region.Store(&named)
	return signed(ctx, s.keys, request)
}
