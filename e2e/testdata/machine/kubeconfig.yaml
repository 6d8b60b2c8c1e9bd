apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://10.88.0.1:6443", certificate-authority: /etc/certificates/apiserver.crt}}]
users: [{name: admin, user: {token: made-up}}]
