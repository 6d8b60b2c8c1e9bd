package origintest

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"os"
	"testing"
)

// WriteGoogleKey writes the key of a service account whose tokens come from tokenURL, and gives its private part.
func WriteGoogleKey(t testing.TB, file, tokenURL string) string {
	t.Helper()
	key, err := rsa.GenerateKey(rand.Reader, 1024)
	if err != nil {
		t.Fatal(err)
	}
	private := string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))
	text, _ := json.Marshal(map[string]string{ // Strings always encode.
		"type": "service_account", "client_email": "stoke@test.invalid", "private_key": private, "token_uri": tokenURL,
	})
	if err := os.WriteFile(file, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return private
}
