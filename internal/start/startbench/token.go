package startbench

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// web uses no proxy, since the server is on this machine.
var web = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// askForToken returns when the server has answered a request. By default that is one of OpenAI's API.
func (b *bench) askForToken(ctx context.Context) error {
	base := b.Ready.Scheme + "://" + b.Ready.Host
	if b.Ready.Scheme == "tcp" {
		base = "http://" + b.Ready.Host
	}
	target, body := b.Request, b.Body
	if target == "" {
		target = base + "/v1/completions"
	}
	if body == "" {
		completion, _ := json.Marshal(map[string]any{"model": b.servedName(ctx, base), "prompt": "Hello", "max_tokens": 1})
		body = string(completion)
	}
	if _, err := call(ctx, http.MethodPost, target, body); err != nil {
		return fmt.Errorf("ask for a token: %w; give the server's own --request and --body", err)
	}
	return nil
}

// servedName is the model's path, unless the server lists another name.
func (b *bench) servedName(ctx context.Context, base string) string {
	var list struct{ Data []struct{ ID string } }
	text, err := call(ctx, http.MethodGet, base+"/v1/models", "")
	if err != nil || json.Unmarshal(text, &list) != nil || len(list.Data) == 0 {
		return b.modelPath()
	}
	return list.Data[0].ID
}

func call(ctx context.Context, method, target, body string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, method, target, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := web.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answered %s, %.200q", resp.Status, text)
	}
	return text, err
}
