package s3

// Which redirects are followed, and with what. The SDK's own client would follow one from
// https to http, and would send the signature to any port or subdomain of the endpoint.

import (
	"net/http"
	"strings"
	"time"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"

	"stoke.dev/stoke/internal/origin"
)

const maxRedirects = 10

var keyHeaders = []string{"Authorization", "X-Amz-Security-Token", "X-Amz-S3session-Token"}

// newHTTPClient takes the SDK's transport, which has the authorities of AWS_CA_BUNDLE.
func newHTTPClient(sdk *awshttp.BuildableClient, timeout time.Duration) *http.Client {
	return &http.Client{Transport: sdk.GetTransport(), CheckRedirect: checkRedirect, Timeout: timeout}
}

// checkRedirect follows a 307 or 308, which keep the method. Once a request has left
// the first host and port, it goes on without the keys.
func checkRedirect(next *http.Request, via []*http.Request) error {
	status := next.Response.StatusCode
	if status != http.StatusTemporaryRedirect && status != http.StatusPermanentRedirect {
		return http.ErrUseLastResponse
	}
	from := via[len(via)-1].URL
	if from.Scheme == "https" && next.URL.Scheme != "https" { // Anyone on the way could change the bytes.
		return final("%s points to %s, which is not encrypted", origin.Server(from), origin.Server(next.URL))
	}
	if len(via) >= maxRedirects {
		return final("the redirects of %s have no end", origin.Server(from))
	}
	left := !strings.EqualFold(next.URL.Host, from.Host)
	for _, earlier := range via {
		left = left || !strings.EqualFold(earlier.URL.Host, from.Host)
	}
	if left {
		for _, name := range keyHeaders {
			next.Header.Del(name)
		}
	}
	return nil
}
