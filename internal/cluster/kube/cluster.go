package kube

import (
	"context"
	"fmt"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
)

// A Cluster is a connection to an API server.
type Cluster struct {
	api *rest.RESTClient
	log *slog.Logger
}

// Connect uses the given kubeconfig, or the pod's service account if there is none.
// It sends no request.
func Connect(kubeconfig string, log *slog.Logger) (*Cluster, error) {
	klog.SetSlogLogger(log)
	cfg, err := rest.InClusterConfig()
	if kubeconfig != "" {
		cfg, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if err != nil {
		return nil, fmt.Errorf("find the Kubernetes API server: %w; outside a pod, pass --kubeconfig", err)
	}
	// Only the core types, where a full client set would triple the binary.
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	cfg.APIPath = "/api"
	cfg.GroupVersion = &corev1.SchemeGroupVersion
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.ContentType = runtime.ContentTypeProtobuf
	cfg.UserAgent = "stoke"
	cfg.QPS, cfg.Burst = 20, 40 // Each label change goes to every watcher of nodes.
	api, err := rest.RESTClientFor(cfg)
	return &Cluster{api, log}, err
}

// watch keeps a store of the objects that match, each cut down by slim, until ctx ends.
func (c *Cluster) watch(
	ctx context.Context, resource string, kind runtime.Object, match fields.Selector, slim cache.TransformFunc, added func(),
) cache.Store {
	store, controller := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(c.api, resource, corev1.NamespaceAll, match),
		ObjectType:    kind, Transform: slim,
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: func(any) { added() }},
	})
	go controller.RunWithContext(ctx)
	return store
}
