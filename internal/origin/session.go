package origin

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const renewEvery = time.Second

// A Session is a store's client, made at its first use and again when its keys are refused.
// So a start does not wait for credentials, and rotated ones need no restart.
type Session[Client any] struct {
	Open       func() (*Client, error) // It may wait for a metadata service.
	BlamesKeys func(error) bool

	opening singleflight.Group

	mu     sync.Mutex // Guards the fields below.
	client *Client
	opened time.Time
}

// Do makes a request, and once more with a new client if its keys are refused.
func (s *Session[Client]) Do(ctx context.Context, request func(*Client) error) error {
	client, err := s.otherThan(ctx, nil)
	if err != nil {
		return err
	}
	err = request(client)
	if err == nil || !s.BlamesKeys(err) {
		return err
	}
	renewed, openErr := s.otherThan(ctx, client)
	if openErr != nil || renewed == client {
		return err
	}
	return request(renewed)
}

// otherThan gives the client. It makes a new one in place of that refused, unless that is new itself.
func (s *Session[Client]) otherThan(ctx context.Context, refused *Client) (*Client, error) {
	s.mu.Lock()
	client, opened := s.client, s.opened
	s.mu.Unlock()
	if client != refused || time.Since(opened) < renewEvery {
		return client, nil
	}
	select {
	case got := <-s.opening.DoChan("", s.open):
		client, _ = got.Val.(*Client)
		return client, got.Err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s *Session[Client]) open() (any, error) {
	client, err := s.Open()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.client = client
	s.opened = time.Now()
	return client, nil
}
