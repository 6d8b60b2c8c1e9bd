package kube

// Under `helm template` a chart cannot see the cluster, so secrets that it made would differ at each
// run. It then makes an empty Secret, which a job fills once.

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Secrets names what FillSecrets writes to.
type Secrets struct {
	Namespace, Secret string
	Webhook           string // A MutatingWebhookConfiguration, or empty.
	Host              string // By which the API server calls the webhook.
}

// FillSecrets gives a Secret the token and the certificate that it lacks, and has the webhook trust that certificate.
func (c *Cluster) FillSecrets(ctx context.Context, names Secrets) error {
	var secret corev1.Secret
	if err := c.api.Get().Namespace(names.Namespace).Resource("secrets").Name(names.Secret).Do(ctx).Into(&secret); err != nil {
		return fmt.Errorf("read the secret: %w; the chart makes it, empty", err)
	}
	if secret.Data == nil {
		secret.Data = map[string][]byte{}
	}
	if len(secret.Data["token"]) == 0 {
		secret.Data["token"] = []byte(rand.Text() + rand.Text())
	}
	if len(secret.Data[corev1.TLSCertKey]) == 0 {
		certificate, key, err := selfSigned(names.Host)
		if err != nil {
			return err
		}
		secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey] = certificate, key
	}
	// It fails if another job has written since the read, and changes nothing if nothing was added.
	if err := c.api.Put().Namespace(names.Namespace).Resource("secrets").Name(names.Secret).Body(&secret).Do(ctx).Error(); err != nil {
		return fmt.Errorf("write the secret: %w; run this again", err)
	}
	if names.Webhook == "" {
		return nil
	}

	patch, _ := json.Marshal([]addition{{"add", "/webhooks/0/clientConfig/caBundle", secret.Data[corev1.TLSCertKey]}}) // Bytes always encode.
	const webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
	if err := c.api.Patch(types.JSONPatchType).AbsPath(webhooks, names.Webhook).Body(patch).Do(ctx).Error(); err != nil {
		return fmt.Errorf("have the webhook trust its certificate: %w; run this again once it exists", err)
	}
	return nil
}

func selfSigned(host string) (certificatePEM, keyPEM []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "stoke"}, DNSNames: []string{host},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, nil, err
	}
	certificatePEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	return certificatePEM, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), nil
}
