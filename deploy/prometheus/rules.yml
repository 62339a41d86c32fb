# The daemon detects incidents. These rules preserve them across restarts, and map them to alerts.
# Rules match on job, namespace, instance, root and run only, so user-defined labels reach the alerts.
# A join's "one" side is always aggregated, so a duplicate target cannot cause an evaluation error.
groups:
  - name: trainer-watcher
    rules:
      # While a daemon is down, loading or unable to reach a root, its last incidents persist, so a
      # restart neither resolves nor refires an alert.
      - record: trainer:trouble
        expr: |
          trainer_incident
          or (
            trainer:trouble
            unless on (job, namespace, instance) watcher_ready == 1
            and on (job, namespace, instance) last_over_time(watcher_ready[1d])
          )
          or (trainer:trouble and on (job, namespace, instance, root) watcher_root_reachable == 0)

      # Labels that can change within one incident are dropped, or each change would alert again.
      # The description queries them. No `for`: the daemon reports only sustained anomalies.
      - alert: TrainerDiverged
        expr: max without (kind, state, checkpoint, resumable) (trainer:trouble{trouble="broken"})
        labels: {severity: critical, trouble: diverged}
        annotations:
          summary: A training run has a critical finding.
          description: &incident >-
            {{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace $labels.instance }}
            {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run }}
            {{- $series := "trainer:trouble{" }}
            {{- range $name, $label_value := $labels }}{{ $series = printf "%s%s=%q," $series $name $label_value }}{{ end }}
            {{- $labels.run }} in {{ $labels.root }}
            {{- with $labels.owner }} (owner {{ . }}){{ end }}
            {{- if eq $labels.trouble "spikes" }} has repeated spikes.
            {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
            {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end }} are idle.
            {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
            {{- $step := printf "%.0f" $value }}
            {{- if eq .trouble "broken" }} has had a critical finding since step {{ $step }}: {{ .kind }}.
            {{- else if eq .trouble "failed" }} failed at step {{ $step }}.
            {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}.
            {{- else if eq .trouble "two_jobs" }} has two jobs writing to its output directory.
            {{- else if eq .trouble "unreadable" }} has a file that cannot be read ({{ .kind }}).
            {{- else if eq .kind "not_kept" }} is not protected from checkpoint rotation: --keep-good failed.
            {{- else }} has had a warning since step {{ $step }}: {{ .kind }}.
            {{- end }}
            {{- if and .checkpoint (match "^(overfit|eval_)" .kind) }} The checkpoint to keep is {{ .checkpoint }}
            {{- else if or (match "^(broken|failed|stalled)$" .trouble) (eq .kind "bad_checkpoint") }}
            {{- with .checkpoint }} Resume from {{ . }}{{ else }} No checkpoint to resume from is known.{{ end }}
            {{- if eq .resumable "no" }} (weights only: the optimizer and the schedule will restart)
            {{- else if eq .resumable "unknown" }} (optimizer state unknown)
            {{- end }}{{ end }}
            {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})" $run .trouble .kind | query }}
            {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }}
            {{- end }}{{ end }}{{ end }}{{ end }}
            {{- range printf "topk(1, trainer_job_info{%s})" $run | query }}
            {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }}
            {{- with .Labels.slurm_job_id }}{{ "\n" }}Slurm job: {{ . }}{{ end }}
            {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{ end }}
            {{- end }}{{ "\n" }}
            {{- with $externalLabels.grafana_url }}
            {{- reReplaceAll "/+$" "" . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run }}
            {{- else }}
            {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}}
            /?root={{ urlquery $labels.root }}&run={{ urlquery $labels.run }}
            {{- end }}
          runbook_url: docs/runbooks.md#trainerdiverged
      - alert: TrainerFailed
        expr: max without (state, checkpoint, resumable) (trainer:trouble{trouble="failed"})
        labels: {severity: critical}
        annotations:
          summary: A training job failed before its last step.
          description: *incident
          runbook_url: docs/runbooks.md#trainerfailed
      - alert: TrainerStalled
        expr: max without (state, checkpoint, resumable) (trainer:trouble{trouble="stalled"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A training run stopped making progress before its last step.
          description: *incident
          runbook_url: docs/runbooks.md#trainerstalled
      - alert: TrainerNotLearning
        expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="no_learning", state="running"})
        for: 30m
        labels: {severity: warning, trouble: no_learning}
        annotations:
          summary: A training run has not improved since its start.
          description: *incident
          runbook_url: docs/runbooks.md#trainernotlearning
      - alert: TrainerOverfitting
        expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="overfit", state="running"})
        for: 15m
        labels: {severity: warning, trouble: overfit}
        annotations:
          summary: A training run's eval loss is increasing while its train loss decreases.
          description: *incident
          runbook_url: docs/runbooks.md#traineroverfitting
      # The daemon does not record spike times, so this rule counts the spikes. Each 15-minute range
      # covers a daemon restart.
      - alert: TrainerRepeatedSpikes
        expr: |
          label_replace(last_over_time(trainer_run_info[15m]), "trouble", "spikes", "", "")
          and on (job, namespace, instance, root, run)
            last_over_time(trainer_spikes[15m]) - min_over_time(trainer_spikes[3h]) >= 3
          and on (job, namespace, instance, root, run)
            last_over_time(trainer_run_state{state="running"}[15m])
        labels: {severity: warning}
        annotations:
          summary: A training run has had at least three spikes in three hours.
          description: *incident
          runbook_url: docs/runbooks.md#trainerrepeatedspikes
      - alert: TrainerCheckpointWillNotFit
        expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="disk_full", state="running"})
        for: 5m
        labels: {severity: warning, trouble: disk}
        annotations:
          summary: The next checkpoint will not fit on the disk.
          description: *incident
          runbook_url: docs/runbooks.md#trainercheckpointwillnotfit
      - alert: TrainerBadCheckpoint
        expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="bad_checkpoint"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A training run's latest checkpoint cannot be loaded.
          description: *incident
          runbook_url: docs/runbooks.md#trainerbadcheckpoint
      - alert: TrainerRunWarning
        expr: |
          max without (state, checkpoint, resumable) (trainer:trouble{
            trouble="warning", state="running", kind!~"no_learning|overfit|spike|disk_full|bad_checkpoint"
          })
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A training run has an active warning.
          description: *incident
          runbook_url: docs/runbooks.md#trainerrunwarning
      - alert: TrainerTwoJobs
        expr: max without (owner, state, attempt) (trainer:trouble{trouble="two_jobs"})
        labels: {severity: warning}
        annotations:
          summary: Two jobs are writing to the same output directory.
          description: *incident
          runbook_url: docs/runbooks.md#trainertwojobs
      - alert: TrainerStateUnreadable
        expr: max without (state, attempt) (trainer:trouble{trouble="unreadable"})
        for: 10m
        labels: {severity: warning, reason: '{{ $labels.kind }}'}
        annotations:
          summary: A training run's files cannot be read.
          description: *incident
          runbook_url: docs/runbooks.md#trainerstateunreadable
      - alert: TrainerRootUnreachable
        expr: max without (trouble) (trainer:trouble{trouble="unreachable"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A watched path cannot be listed.
          description: '{{ $labels.instance }} cannot list {{ $labels.root }}: its runs are not monitored.'
          runbook_url: docs/runbooks.md#trainerrootunreachable
      - alert: TrainerWatcherAccessDenied
        expr: watcher_denied_runs > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus's Unix user is denied access to some runs.
          description: >-
            {{ $labels.instance }} withholds {{ $value }} of its runs, so they are not monitored.
            Start trainer-watcher with --allow-user prometheus, give that user read access to the
            runs, or use --token-file.
          runbook_url: docs/runbooks.md#trainerwatcheraccessdenied
      - alert: TrainerWatcherDown
        # The last operand detects a shard whose pod is not a scrape target.
        expr: |
          up{job="trainer-watcher"} == 0
          or absent(up{job="trainer-watcher"})
          or on (job, namespace)
            count by (job, namespace) (watcher_shards) < max by (job, namespace) (watcher_shards)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: trainer-watcher is down.
          description: '{{ or $labels.instance "A daemon" }} cannot be scraped: its runs are not monitored.'
          runbook_url: docs/runbooks.md#trainerwatcherdown

  # Joins dcgm-exporter to runs. Without dcgm-exporter, these rules produce no series.
  - name: trainer-watcher-gpus
    rules:
      # dcgm-exporter 4.8.3 renamed the label Hostname, and 4.9.0 renamed and rescaled the metrics.
      # Its Kubernetes labels have three spellings, depending on its options and on honorLabels.
      - record: trainer:dcgm
        expr: |
          max by (quantity, hostname, gpu, GPU_I_ID, hpc_job, namespace, pod) (
            label_replace(label_replace(label_replace(label_replace(label_replace(
              label_replace(
                DCGM_FI_DEV_GPU_UTIL_RATIO or DCGM_FI_DEV_GPU_UTIL / 100,
                "quantity", "utilization", "", "")
              or label_replace(
                DCGM_FI_DEV_FB_USED_BYTES or DCGM_FI_DEV_FB_USED * 2^20,
                "quantity", "memory_used", "", "")
              or label_replace(
                DCGM_FI_DEV_FB_USED_BYTES + DCGM_FI_DEV_FB_FREE_BYTES
                or (DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE) * 2^20,
                "quantity", "memory_total", "", ""),
              "hostname", "$1", "Hostname", "(.+)"),
              "pod", "$1", "pod_name", "(.+)"),
              "pod", "$1", "exported_pod", "(.+)"),
              "namespace", "$1", "pod_namespace", "(.+)"),
              "namespace", "$1", "exported_namespace", "(.+)")
          )
      # One series for each GPU and each scope that contains it: "Slurm job 7", "pod a" or "host b".
      # A pod name in several namespaces is ambiguous. A host name loses its domain.
      - record: trainer:dcgm_by_scope
        expr: |
          max by (quantity, scope, hostname, gpu, GPU_I_ID) (
            label_replace(trainer:dcgm{hpc_job!=""}, "scope", "Slurm job $1", "hpc_job", "(.+)")
            or label_replace(trainer:dcgm{pod!=""}, "scope", "pod $1", "pod", "(.+)")
              unless on (pod) count by (pod) (group by (namespace, pod) (trainer:dcgm)) > 1
            or label_replace(trainer:dcgm{hostname!=""}, "scope", "host $1", "hostname", `([\d.]+|[^.]+)(\..*)?`)
          )
      # The most specific scope of each active run that has GPUs. A pod's host name is its name.
      - record: trainer:gpu_scope
        expr: |
          group by (job, namespace, instance, root, run, scope) (
            label_replace(trainer_job_info, "scope", "Slurm job $1", "slurm_job_id", "(.+)")
              and on (scope) trainer:dcgm_by_scope
            or on (job, namespace, instance, root, run)
              label_replace(trainer_job_info, "scope", "pod $1", "pod_name", "(.+)")
              and on (scope) trainer:dcgm_by_scope
            or on (job, namespace, instance, root, run)
              label_replace(trainer_job_info, "scope", "pod $1", "hostname", "(.+)")
              and on (scope) trainer:dcgm_by_scope
            or on (job, namespace, instance, root, run)
              label_replace(trainer_job_info, "scope", "host $1", "hostname", `([\d.]+|[^.]+)(\..*)?`)
              and on (scope) trainer:dcgm_by_scope
          )
          and on (job, namespace, instance, root, run) trainer_run_state{state=~"running|stalled"}
      - record: trainer:gpu_utilization_ratio
        expr: trainer:gpu_scope * on (scope) group_left avg by (scope) (trainer:dcgm_by_scope{quantity="utilization"})
      - record: trainer:gpu_memory_used_bytes
        expr: trainer:gpu_scope * on (scope) group_left max by (scope) (trainer:dcgm_by_scope{quantity="memory_used"})
      - record: trainer:gpu_memory_total_bytes
        expr: trainer:gpu_scope * on (scope) group_left max by (scope) (trainer:dcgm_by_scope{quantity="memory_total"})

      # The maximum, not the mean: one busy GPU among many shows that the job is computing.
      - alert: TrainerGpusIdle
        expr: |
          label_replace(trainer_run_info, "trouble", "idle_gpus", "", "")
          and on (job, namespace, instance, root, run) trainer_run_state{state="running"}
          and on (job, namespace, instance, root, run) (
            trainer:gpu_scope
            and on (scope) max by (scope) (trainer:dcgm_by_scope{quantity="utilization"}) < 0.05
          )
        for: 30m
        keep_firing_for: 10m # Covers a restart of the daemon or of dcgm-exporter.
        labels: {severity: warning}
        annotations:
          summary: A running job has not used its GPUs for 30 minutes.
          description: *incident
          runbook_url: docs/runbooks.md#trainergpusidle
