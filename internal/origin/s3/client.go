package s3

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/endpointcreds"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"stoke.dev/stoke/internal/origin"
)

// Options override the AWS SDK's own settings. The zero value overrides none.
type Options struct {
	Endpoint      string
	Region        string // The one that is tried first.
	Profile       string // Its keys beat those of the environment.
	RequesterPays bool
	Anonymous     bool
	VirtualHost   bool          // Address a custom endpoint as bucket.host, not host/bucket.
	Patience      time.Duration // How long a server may take to answer. Zero is no limit.

	// The source has these as its own settings, so advice must not name the flags.
	OwnEndpoint, OwnAnonymous bool
}

// Source serves the objects under one prefix of one bucket. It makes no request
// outside that prefix.
type Source struct {
	client         *s3.Client
	keys           *keyring // Nil when anonymous.
	bucket, prefix string   // The prefix is empty or ends in a slash.
	endpoint       string   // Empty for AWS.
	settings       settingNames
	region         atomic.Pointer[string]
	old            origin.OldVersions
	noIfMatch      atomic.Bool // The server has refused a correct one.
}

// New returns the source for a bucket and prefix. It sends no request.
func New(ctx context.Context, bucket, prefix string, opts Options) (*Source, error) {
	load := func(ctx context.Context) (aws.Config, error) { return loadConfig(ctx, opts) }
	cfg, err := load(ctx)
	if err != nil {
		return nil, fmt.Errorf("load the AWS settings: %w; check %s and ~/.aws/config", err, namesOf(opts).profile)
	}
	s := &Source{bucket: bucket, prefix: origin.Prefix(prefix), settings: namesOf(opts)}
	s.region.Store(&cfg.Region)
	s.client = s3.NewFromConfig(cfg, func(o *s3.Options) {
		if opts.Endpoint != "" {
			o.BaseEndpoint = &opts.Endpoint
		}
		s.endpoint = strings.TrimRight(aws.ToString(o.BaseEndpoint), "/")
		o.UsePathStyle = s.endpoint != "" && !opts.VirtualHost
		o.HTTPClient = newHTTPClient(cfg.HTTPClient.(*awshttp.BuildableClient), 0) // A body takes as long as it keeps coming.
		o.Retryer = aws.NopRetryer{}
		// Some servers send the whole object's checksum with a range.
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.DisableLogOutputChecksumValidationSkipped = true
		o.APIOptions = append(o.APIOptions, leaveEncodingUnsigned)
		if opts.RequesterPays {
			o.APIOptions = append(o.APIOptions, smithyhttp.SetHeaderValue("X-Amz-Request-Payer", "requester"))
		}
		o.HTTPSignerV4 = freshSigner{}
		o.Credentials = aws.AnonymousCredentials{}
		if !opts.Anonymous {
			s.keys = &keyring{provider: cfg.Credentials, load: load}
			o.Credentials = s.keys
		}
	})
	if s.endpoint == "" {
		return s, nil
	}
	if u, err := url.Parse(s.endpoint); err != nil || !origin.IsPlainURL(u) {
		return nil, errors.New("the S3 endpoint is not a plain http or https URL; " +
			"write --s3-endpoint like https://s3.example.com:9000, with no user or password")
	}
	return s, nil
}

// loadConfig gives the servers that hand out credentials the patience for a whole reply. The
// SDK shares one call among all requests, and none of their contexts ends it. The instance
// metadata service keeps the SDK's short limits, since most machines have none.
func loadConfig(ctx context.Context, opts Options) (aws.Config, error) {
	tune := func(t *http.Transport) { origin.TuneTransport(t, opts.Patience) }
	client := awshttp.NewBuildableClient().WithTransportOptions(tune).WithTimeout(opts.Patience)
	return config.LoadDefaultConfig(ctx,
		config.WithRegion(opts.Region),
		config.WithSharedConfigProfile(opts.Profile),
		config.WithDefaultRegion("us-east-1"),
		config.WithLogger(logging.Nop{}),
		config.WithHTTPClient(client),
		config.WithDefaultsMode(aws.DefaultsModeLegacy), // Any other replaces the dialer, and sets limits of a few seconds.
		config.WithEndpointCredentialOptions(func(o *endpointcreds.Options) { o.HTTPClient = newHTTPClient(client, opts.Patience) }),
		config.WithProcessCredentialOptions(func(o *processcreds.Options) { o.Timeout = max(processcreds.DefaultTimeout, opts.Patience) }))
}

// ID implements origin.Source.
func (s *Source) ID() string { return s.where(s.prefix) }

func (s *Source) where(key string) string {
	where := "s3://" + s.bucket + "/" + key
	if s.endpoint != "" {
		where += " at " + s.endpoint
	}
	return where
}

// leaveEncodingUnsigned keeps Accept-Encoding out of the signature. Proxies,
// Google's among them, append to that header.
func leaveEncodingUnsigned(stack *middleware.Stack) error {
	edit := func(id string, change func(*smithyhttp.Request)) middleware.FinalizeMiddleware {
		return middleware.FinalizeMiddlewareFunc(id, func(
			ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler,
		) (middleware.FinalizeOutput, middleware.Metadata, error) {
			if r, ok := in.Request.(*smithyhttp.Request); ok {
				change(r)
			}
			return next.HandleFinalize(ctx, in)
		})
	}
	remove := edit("RemoveEncoding", func(r *smithyhttp.Request) { r.Header.Del("Accept-Encoding") })
	restore := edit("RestoreEncoding", func(r *smithyhttp.Request) { r.Header.Set("Accept-Encoding", "identity") })
	if err := stack.Finalize.Insert(remove, "Signing", middleware.Before); err != nil {
		return err
	}
	return stack.Finalize.Insert(restore, "Signing", middleware.After)
}
