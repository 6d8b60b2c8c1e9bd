# For a kube-scheduler that you run yourself: kube-scheduler --config THIS_FILE.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# Above 100 nodes the scheduler scores only a sample, which may miss the one with the model.
percentageOfNodesToScore: 100
extenders:
  # A scheduler on the host's network cannot resolve this name; use the Service's cluster IP.
  - urlPrefix: http://stoke-hints.stoke.svc:7070/v1/extender
    prioritizeVerb: prioritize
    weight: 10 # The built-in plugins favour empty nodes.
    nodeCacheCapable: true # Send names, not whole Node objects.
    ignorable: true
    httpTimeout: 200ms # Every pod waits this long for a hung service.
