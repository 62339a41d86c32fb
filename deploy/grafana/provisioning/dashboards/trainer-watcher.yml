apiVersion: 1
providers:
  - name: trainer-watcher
    folder: Training
    type: file
    options:
      path: /etc/grafana/dashboards
