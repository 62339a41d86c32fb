# RUNS=/path/to/runs GRAFANA_PASSWORD=... docker compose -f deploy/compose.yml up -d
name: trainer-watcher

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  watcher:
    <<: *hardened
    build: {context: .., dockerfile: deploy/Dockerfile}
    user: ${WATCHER_USER:-65532:65532}
    read_only: true
    tmpfs: [/tmp]
    # Mounted at the host's path, so that checkpoint paths in messages are valid on the host.
    command: [serve, "${RUNS:?set RUNS to the absolute path of your runs}", --allow-host, watcher]
    volumes:
      - type: bind
        source: ${RUNS:?}
        target: ${RUNS:?}
        read_only: true
        # Makes later host mounts under that path, such as those of autofs, visible.
        bind: {propagation: "${RUNS_PROPAGATION:-rslave}"}
      - /etc/passwd:/etc/passwd:ro # Resolves owner IDs to user names.
    ports: ["127.0.0.1:10722:10722"]

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.16.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    <<: *hardened
    image: prom/alertmanager:v0.35.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes:
      - ./alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    <<: *hardened
    image: grafana/grafana:13.3.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      # Without this toggle, Grafana does not escape a double quote in a run's name.
      GF_FEATURE_TOGGLES_ENABLE: prometheusSpecialCharsInLabelValues
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  alertmanager:
  grafana:
