groups:
  - name: commprobe-jobs
    rules:
      - alert: CommprobeJobLosesTime
        expr: rate(commprobe_lost_seconds_total[5m]) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ or $labels.slurm_job $labels.pod_uid \"without a name\" }} on {{ $labels.instance }} loses up to {{ $value | humanizePercentage }} of its time to {{ $labels.cause }}."
          description: The agent's log has the finding, with its culprit and its fix.

      # A finding may come before its job's first scrape, and increase() alone misses that.
      - alert: CommprobeCriticalFinding
        expr: |
          sum without (severity) (
            increase(commprobe_findings_total{severity="critical"}[10m]) > 0
            or (
              commprobe_findings_total{severity="critical"} > 0
              unless last_over_time(commprobe_findings_total{severity="critical"}[1h] offset 10m)
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "Job {{ or $labels.slurm_job $labels.pod_uid \"without a name\" }} on {{ $labels.instance }} has a critical finding: {{ $labels.cause }}."
          description: The agent's log has the finding, with its evidence and its fix.

      - alert: CommprobeSlowSteps
        expr: histogram_quantile(0.99, rate(commprobe_alpha_seconds_bucket{phase="total"}[5m])) > 0.001
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One in a hundred steps of job {{ or $labels.slurm_job $labels.pod_uid \"without a name\" }} on {{ $labels.instance }} has an α above 1 ms."
          description: Run `commprobe report` on the agent's latest dump.

  - name: commprobe-agent
    rules:
      - alert: CommprobeAgentDown
        expr: up{job="commprobe"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."

      - alert: CommprobeSchedulerUnseen
        expr: commprobe_source_up{source="sched"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot see the scheduler, so it finds few causes."
          description: It needs CAP_BPF, CAP_PERFMON, the host's pids, and Linux 5.10 or later (5.15 on aarch64) with BTF.

      - alert: CommprobeLosesEvents
        expr: rate(commprobe_lost_events_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps losing events, so its counts are too low."
          description: Give it a CPU that the jobs do not use, and no CPU limit.

      - alert: CommprobeCannotDump
        expr: increase(commprobe_dumps_skipped_total{reason!="rate"}[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} could not keep a dump ({{ $labels.reason }})."
          description: Check that --dump-dir is writable and has room, or raise --dump-quota.
