package hubserver

import (
	"net/http"
	"strings"

	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

func askForToken(w http.ResponseWriter, r *http.Request) {
	fix := "set HF_TOKEN to a reader's token: that in the daemon's --reader-token-file, or a tenant's. The cluster's is not taken"
	if strings.HasPrefix(r.UserAgent(), "llama-cpp") {
		fix += ". llama.cpp sends only a token of the Hub's shape; make one with `echo hf_$(openssl rand -hex 32)`"
	}
	// The client takes a 401 with any other message for a missing repo.
	w.Header().Set("X-Error-Message", "Invalid credentials in Authorization header")
	httpjson.Reply(w, nil, httpjson.Errorf(http.StatusUnauthorized, "%s", fix))
}

// serveWhoami names a caller by its first tenant.
func serveWhoami(w http.ResponseWriter, r *http.Request) error {
	name := "reader"
	for _, grant := range access.Caller(r.Context()) {
		if grant.Tenant != nil {
			name = grant.Tenant.Name
			break
		}
	}
	token := map[string]string{"displayName": name, "role": "read"}
	return reply(w, map[string]any{
		"type": "user", "name": name, "fullname": name, "orgs": []string{},
		"auth": map[string]any{"type": "access_token", "accessToken": token},
	})
}

// serveAuthCheck answers for a repo that the caller has been found to have access to.
func serveAuthCheck(w http.ResponseWriter, right string) error {
	if right != "" {
		return httpjson.Errorf(http.StatusForbidden, "this Hub can only be read; write to the daemon's source instead")
	}
	httpjson.OK(w, nil)
	return nil
}
