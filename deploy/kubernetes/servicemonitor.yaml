apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: trainer-watcher
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: trainer-watcher}
  endpoints:
    - port: http
      interval: 30s
      relabelings:
        # A pod keeps its name, unlike its address, so a restart does not refire every alert.
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
