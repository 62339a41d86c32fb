global:
  scrape_interval: 15s
  evaluation_interval: 15s
  external_labels:
    grafana_url: http://localhost:3000 # The base of the links in alerts, as a browser reaches it.

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  # TrainerWatcherDown selects this job name.
  - job_name: trainer-watcher
    static_configs:
      - targets: [watcher:10722]

# Serves every logged row to the dashboards. Add one entry for each shard.
remote_read:
  - url: http://watcher:10722/api/v1/read
    # Only history queries reach the daemon, so a slow one cannot delay a rule.
    required_matchers: {source: history}
    # Otherwise Prometheus assumes that its own blocks have all recent samples.
    read_recent: true
    # Otherwise each external label becomes a matcher, which no history series satisfies.
    filter_external_labels: false
    remote_timeout: 10s
