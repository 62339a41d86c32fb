# A merge patch for your Prometheus resource, because a ServiceMonitor cannot configure remote read.
# It replaces `spec.remoteRead`, so add your existing entries. Replace `default` with the namespace
# of the StatefulSet, and list one entry for each pod. ../prometheus/prometheus.yml explains them.
spec:
  externalLabels:
    grafana_url: https://grafana.example.org
  remoteRead:
    - url: http://trainer-watcher-0.trainer-watcher.default.svc:10722/api/v1/read
      requiredMatchers: {source: history}
      readRecent: true
      filterExternalLabels: false
      remoteTimeout: 10s
    - url: http://trainer-watcher-1.trainer-watcher.default.svc:10722/api/v1/read
      requiredMatchers: {source: history}
      readRecent: true
      filterExternalLabels: false
      remoteTimeout: 10s
