// Package client talks to a Stoke daemon, or to a hint service.
// A refusal comes back as an *api.Error.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"stoke.dev/stoke/api"
)

// A conn makes JSON calls to one server.
type conn struct {
	http        *http.Client
	base, token string
	unreachable func(error) error // Adds the likely fix.
}

// send posts in, or gets if it is nil, and returns the body of a success.
func (c *conn) send(ctx context.Context, route string, in any) (io.ReadCloser, error) {
	resp, err := c.ask(ctx, route, in)
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

// ask is send, with the answer's header.
func (c *conn) ask(ctx context.Context, route string, in any) (*http.Response, error) {
	method, body := http.MethodGet, []byte(nil)
	if in != nil {
		var err error
		body, err = json.Marshal(in)
		if err != nil {
			return nil, err
		}
		method = http.MethodPost
	}
	req, err := http.NewRequestWithContext(ctx, method, c.base+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	return c.do(req)
}

func (c *conn) authorize(req *http.Request) {
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
}

// do gives the answer to a request if that is a success.
func (c *conn) do(req *http.Request) (*http.Response, error) {
	c.authorize(req)
	resp, err := c.http.Do(req)
	if sent, ok := errors.AsType[*url.Error](err); ok && req.Context().Err() == nil {
		return nil, c.unreachable(sent.Err)
	} else if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 == 2 {
		return resp, nil
	}
	defer resp.Body.Close()
	return nil, refusalOf(resp)
}

func refusalOf(resp *http.Response) error {
	refusal := &api.Error{Status: resp.StatusCode}
	if json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(refusal) != nil || refusal.Message == "" {
		refusal.Message = fmt.Sprintf("the server answered %s; check that it is Stoke", resp.Status)
	}
	return refusal
}

func call[T any](ctx context.Context, c *conn, route string, in any) (out T, err error) {
	body, err := c.send(ctx, route, in)
	if err != nil {
		return out, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&out); err != nil {
		return out, fmt.Errorf("read the answer to %s: %w", route, err)
	}
	_, _ = io.Copy(io.Discard, body) // To the end, so that the connection is kept.
	return out, nil
}
