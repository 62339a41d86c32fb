# Generated from ../prometheus/rules.yml by `make generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: trainer-watcher
spec:
  groups:
  - name: trainer-watcher
    rules:
    - record: trainer:trouble
      expr: "trainer_incident\nor (\n  trainer:trouble\n  unless on (job, namespace, instance) watcher_ready\
        \ == 1\n  and on (job, namespace, instance) last_over_time(watcher_ready[1d])\n)\nor (trainer:trouble\
        \ and on (job, namespace, instance, root) watcher_root_reachable == 0)\n"
    - alert: TrainerDiverged
      expr: max without (kind, state, checkpoint, resumable) (trainer:trouble{trouble="broken"})
      labels:
        severity: critical
        trouble: diverged
      annotations:
        summary: A training run has a critical finding.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerdiverged
    - alert: TrainerFailed
      expr: max without (state, checkpoint, resumable) (trainer:trouble{trouble="failed"})
      labels:
        severity: critical
      annotations:
        summary: A training job failed before its last step.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerfailed
    - alert: TrainerStalled
      expr: max without (state, checkpoint, resumable) (trainer:trouble{trouble="stalled"})
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: A training run stopped making progress before its last step.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerstalled
    - alert: TrainerNotLearning
      expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="no_learning", state="running"})
      for: 30m
      labels:
        severity: warning
        trouble: no_learning
      annotations:
        summary: A training run has not improved since its start.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainernotlearning
    - alert: TrainerOverfitting
      expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="overfit", state="running"})
      for: 15m
      labels:
        severity: warning
        trouble: overfit
      annotations:
        summary: A training run's eval loss is increasing while its train loss decreases.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#traineroverfitting
    - alert: TrainerRepeatedSpikes
      expr: "label_replace(last_over_time(trainer_run_info[15m]), \"trouble\", \"spikes\", \"\", \"\"\
        )\nand on (job, namespace, instance, root, run)\n  last_over_time(trainer_spikes[15m]) - min_over_time(trainer_spikes[3h])\
        \ >= 3\nand on (job, namespace, instance, root, run)\n  last_over_time(trainer_run_state{state=\"\
        running\"}[15m])\n"
      labels:
        severity: warning
      annotations:
        summary: A training run has had at least three spikes in three hours.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerrepeatedspikes
    - alert: TrainerCheckpointWillNotFit
      expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="disk_full", state="running"})
      for: 5m
      labels:
        severity: warning
        trouble: disk
      annotations:
        summary: The next checkpoint will not fit on the disk.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainercheckpointwillnotfit
    - alert: TrainerBadCheckpoint
      expr: max without (state, checkpoint, resumable) (trainer:trouble{kind="bad_checkpoint"})
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: A training run's latest checkpoint cannot be loaded.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerbadcheckpoint
    - alert: TrainerRunWarning
      expr: "max without (state, checkpoint, resumable) (trainer:trouble{\n  trouble=\"warning\", state=\"\
        running\", kind!~\"no_learning|overfit|spike|disk_full|bad_checkpoint\"\n})\n"
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: A training run has an active warning.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerrunwarning
    - alert: TrainerTwoJobs
      expr: max without (owner, state, attempt) (trainer:trouble{trouble="two_jobs"})
      labels:
        severity: warning
      annotations:
        summary: Two jobs are writing to the same output directory.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainertwojobs
    - alert: TrainerStateUnreadable
      expr: max without (state, attempt) (trainer:trouble{trouble="unreadable"})
      for: 10m
      labels:
        severity: warning
        reason: '{{ $labels.kind }}'
      annotations:
        summary: A training run's files cannot be read.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainerstateunreadable
    - alert: TrainerRootUnreachable
      expr: max without (trouble) (trainer:trouble{trouble="unreachable"})
      for: 10m
      labels:
        severity: critical
      annotations:
        summary: A watched path cannot be listed.
        description: '{{ $labels.instance }} cannot list {{ $labels.root }}: its runs are not monitored.'
        runbook_url: docs/runbooks.md#trainerrootunreachable
    - alert: TrainerWatcherAccessDenied
      expr: watcher_denied_runs > 0
      for: 5m
      labels:
        severity: critical
      annotations:
        summary: Prometheus's Unix user is denied access to some runs.
        description: '{{ $labels.instance }} withholds {{ $value }} of its runs, so they are not monitored.
          Start trainer-watcher with --allow-user prometheus, give that user read access to the runs,
          or use --token-file.'
        runbook_url: docs/runbooks.md#trainerwatcheraccessdenied
    - alert: TrainerWatcherDown
      expr: "up{job=\"trainer-watcher\"} == 0\nor absent(up{job=\"trainer-watcher\"})\nor on (job, namespace)\n\
        \  count by (job, namespace) (watcher_shards) < max by (job, namespace) (watcher_shards)\n"
      for: 10m
      labels:
        severity: critical
      annotations:
        summary: trainer-watcher is down.
        description: '{{ or $labels.instance "A daemon" }} cannot be scraped: its runs are not monitored.'
        runbook_url: docs/runbooks.md#trainerwatcherdown
  - name: trainer-watcher-gpus
    rules:
    - record: trainer:dcgm
      expr: "max by (quantity, hostname, gpu, GPU_I_ID, hpc_job, namespace, pod) (\n  label_replace(label_replace(label_replace(label_replace(label_replace(\n\
        \    label_replace(\n      DCGM_FI_DEV_GPU_UTIL_RATIO or DCGM_FI_DEV_GPU_UTIL / 100,\n      \"\
        quantity\", \"utilization\", \"\", \"\")\n    or label_replace(\n      DCGM_FI_DEV_FB_USED_BYTES\
        \ or DCGM_FI_DEV_FB_USED * 2^20,\n      \"quantity\", \"memory_used\", \"\", \"\")\n    or label_replace(\n\
        \      DCGM_FI_DEV_FB_USED_BYTES + DCGM_FI_DEV_FB_FREE_BYTES\n      or (DCGM_FI_DEV_FB_USED +\
        \ DCGM_FI_DEV_FB_FREE) * 2^20,\n      \"quantity\", \"memory_total\", \"\", \"\"),\n    \"hostname\"\
        , \"$1\", \"Hostname\", \"(.+)\"),\n    \"pod\", \"$1\", \"pod_name\", \"(.+)\"),\n    \"pod\"\
        , \"$1\", \"exported_pod\", \"(.+)\"),\n    \"namespace\", \"$1\", \"pod_namespace\", \"(.+)\"\
        ),\n    \"namespace\", \"$1\", \"exported_namespace\", \"(.+)\")\n)\n"
    - record: trainer:dcgm_by_scope
      expr: "max by (quantity, scope, hostname, gpu, GPU_I_ID) (\n  label_replace(trainer:dcgm{hpc_job!=\"\
        \"}, \"scope\", \"Slurm job $1\", \"hpc_job\", \"(.+)\")\n  or label_replace(trainer:dcgm{pod!=\"\
        \"}, \"scope\", \"pod $1\", \"pod\", \"(.+)\")\n    unless on (pod) count by (pod) (group by (namespace,\
        \ pod) (trainer:dcgm)) > 1\n  or label_replace(trainer:dcgm{hostname!=\"\"}, \"scope\", \"host\
        \ $1\", \"hostname\", `([\\d.]+|[^.]+)(\\..*)?`)\n)\n"
    - record: trainer:gpu_scope
      expr: "group by (job, namespace, instance, root, run, scope) (\n  label_replace(trainer_job_info,\
        \ \"scope\", \"Slurm job $1\", \"slurm_job_id\", \"(.+)\")\n    and on (scope) trainer:dcgm_by_scope\n\
        \  or on (job, namespace, instance, root, run)\n    label_replace(trainer_job_info, \"scope\"\
        , \"pod $1\", \"pod_name\", \"(.+)\")\n    and on (scope) trainer:dcgm_by_scope\n  or on (job,\
        \ namespace, instance, root, run)\n    label_replace(trainer_job_info, \"scope\", \"pod $1\",\
        \ \"hostname\", \"(.+)\")\n    and on (scope) trainer:dcgm_by_scope\n  or on (job, namespace,\
        \ instance, root, run)\n    label_replace(trainer_job_info, \"scope\", \"host $1\", \"hostname\"\
        , `([\\d.]+|[^.]+)(\\..*)?`)\n    and on (scope) trainer:dcgm_by_scope\n)\nand on (job, namespace,\
        \ instance, root, run) trainer_run_state{state=~\"running|stalled\"}\n"
    - record: trainer:gpu_utilization_ratio
      expr: trainer:gpu_scope * on (scope) group_left avg by (scope) (trainer:dcgm_by_scope{quantity="utilization"})
    - record: trainer:gpu_memory_used_bytes
      expr: trainer:gpu_scope * on (scope) group_left max by (scope) (trainer:dcgm_by_scope{quantity="memory_used"})
    - record: trainer:gpu_memory_total_bytes
      expr: trainer:gpu_scope * on (scope) group_left max by (scope) (trainer:dcgm_by_scope{quantity="memory_total"})
    - alert: TrainerGpusIdle
      expr: "label_replace(trainer_run_info, \"trouble\", \"idle_gpus\", \"\", \"\")\nand on (job, namespace,\
        \ instance, root, run) trainer_run_state{state=\"running\"}\nand on (job, namespace, instance,\
        \ root, run) (\n  trainer:gpu_scope\n  and on (scope) max by (scope) (trainer:dcgm_by_scope{quantity=\"\
        utilization\"}) < 0.05\n)\n"
      for: 30m
      keep_firing_for: 10m
      labels:
        severity: warning
      annotations:
        summary: A running job has not used its GPUs for 30 minutes.
        description: '{{- $target := printf "job=%q,namespace=%q,instance=%q" $labels.job $labels.namespace
          $labels.instance }} {{- $run := printf "%s,root=%q,run=%q" $target $labels.root $labels.run
          }} {{- $series := "trainer:trouble{" }} {{- range $name, $label_value := $labels }}{{ $series
          = printf "%s%s=%q," $series $name $label_value }}{{ end }} {{- $labels.run }} in {{ $labels.root
          }} {{- with $labels.owner }} (owner {{ . }}){{ end }} {{- if eq $labels.trouble "spikes" }}
          has repeated spikes. {{- else if eq $labels.trouble "idle_gpus" }} is running, but all GPUs
          {{- range printf "topk(1, trainer:gpu_scope{%s})" $run | query }} of {{ .Labels.scope }}{{ end
          }} are idle. {{- else }}{{ range printf "topk(1, %s})" $series | query }}{{ with .Labels }}
          {{- $step := printf "%.0f" $value }} {{- if eq .trouble "broken" }} has had a critical finding
          since step {{ $step }}: {{ .kind }}. {{- else if eq .trouble "failed" }} failed at step {{ $step
          }}. {{- else if eq .trouble "stalled" }} has made no progress since step {{ $step }}. {{- else
          if eq .trouble "two_jobs" }} has two jobs writing to its output directory. {{- else if eq .trouble
          "unreadable" }} has a file that cannot be read ({{ .kind }}). {{- else if eq .kind "not_kept"
          }} is not protected from checkpoint rotation: --keep-good failed. {{- else }} has had a warning
          since step {{ $step }}: {{ .kind }}. {{- end }} {{- if and .checkpoint (match "^(overfit|eval_)"
          .kind) }} The checkpoint to keep is {{ .checkpoint }} {{- else if or (match "^(broken|failed|stalled)$"
          .trouble) (eq .kind "bad_checkpoint") }} {{- with .checkpoint }} Resume from {{ . }}{{ else
          }} No checkpoint to resume from is known.{{ end }} {{- if eq .resumable "no" }} (weights only:
          the optimizer and the schedule will restart) {{- else if eq .resumable "unknown" }} (optimizer
          state unknown) {{- end }}{{ end }} {{- range printf "topk(1, trainer_incident_info{%s,trouble=%q,kind=%q})"
          $run .trouble .kind | query }} {{- with .Labels.cause }}{{ "\n" }}Cause: {{ . }}{{ end }} {{-
          end }}{{ end }}{{ end }}{{ end }} {{- range printf "topk(1, trainer_job_info{%s})" $run | query
          }} {{- with .Labels.hostname }}{{ "\n" }}Host: {{ . }}{{ end }} {{- with .Labels.slurm_job_id
          }}{{ "\n" }}Slurm job: {{ . }}{{ end }} {{- with .Labels.pod_name }}{{ "\n" }}Pod: {{ . }}{{
          end }} {{- end }}{{ "\n" }} {{- with $externalLabels.grafana_url }} {{- reReplaceAll "/+$" ""
          . }}/d/trainer-watcher-run?var-root={{ urlquery $labels.root }}&var-run={{ urlquery $labels.run
          }} {{- else }} {{- range printf "topk(1, last_over_time(watcher_web_info{%s}[1d]))" $target
          | query }}{{ .Labels.url }}{{ else }}http://{{ $labels.instance }}{{ end -}} /?root={{ urlquery
          $labels.root }}&run={{ urlquery $labels.run }} {{- end }}'
        runbook_url: docs/runbooks.md#trainergpusidle
