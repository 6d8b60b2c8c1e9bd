package secure

import (
	"net/http"
	"testing"

	"stoke.dev/stoke/internal/origin/origintest"
)

// An ingress before the hint service, or before a peer, usually offers it.
func TestTheClusterReachesAServerThatOffersHTTP2(t *testing.T) {
	certFile, _ := origintest.Certificate(t)
	creds, err := Load(Files{CA: certFile})
	if err != nil {
		t.Fatal(err)
	}
	client := http.Client{Transport: creds.Transport()}
	resp, err := client.Get(origintest.ServeTLS(t, http.NotFoundHandler()))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusNotFound {
		t.Errorf("got %s", resp.Status)
	}
}
