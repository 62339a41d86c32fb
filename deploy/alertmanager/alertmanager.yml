route:
  receiver: chat
  group_by: [alertname, cluster, namespace, job, root, run]
  group_wait: 30s
  group_interval: 5m
  # A canceled run's critical alert keeps firing for about a day, and must notify only once.
  repeat_interval: 3d
  routes:
    # Alerts have the labels of `label_patterns` and `labels`. To copy a team's alerts to it:
    #
    # - matchers: [team="speech"]
    #   receiver: speech
    #   continue: true
    - matchers: [severity="critical"]
      receiver: pager
    # A full disk, failing mount or lost node affects many runs, so they share one notification.
    - matchers: [alertname=~"TrainerCheckpointWillNotFit|TrainerStateUnreadable|TrainerStalled"]
      group_by: [alertname, cluster, namespace, job, root]

# `cluster` and `namespace` separate installations. An absent label is equal for all alerts.
inhibit_rules:
  - source_matchers: [alertname=~"TrainerDiverged|TrainerFailed"]
    target_matchers: [severity="warning", alertname!~"TrainerTwoJobs|TrainerBadCheckpoint"]
    equal: [cluster, namespace, job, root, run]
  - source_matchers: [alertname=~"TrainerCheckpointWillNotFit|TrainerStateUnreadable"]
    target_matchers: [alertname="TrainerStalled"]
    equal: [cluster, namespace, job, root, run]
  - source_matchers: [alertname="TrainerStalled"]
    target_matchers: [alertname="TrainerGpusIdle"]
    equal: [cluster, namespace, job, root, run]
  - source_matchers: [alertname="TrainerRootUnreachable"]
    target_matchers: [severity="warning"]
    equal: [cluster, namespace, job, root]
  - source_matchers: [alertname="TrainerWatcherDown"]
    target_matchers: [severity="warning"]
    equal: [cluster, namespace, job, instance]

# By default, alerts appear only in Alertmanager's web UI. Configure a destination for each
# receiver, for example:
#
#     webhook_configs:
#       - url: https://example.org/hook
receivers:
  - name: pager
  - name: chat
