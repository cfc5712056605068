# promtool test rules alerts-test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: only a lasting loss of more than a twentieth alerts
    interval: 1m
    input_series:
      - series: commprobe_lost_seconds_total{instance="a", slurm_job="812", cause="cpu-contention"}
        values: 0+15x20
      - series: commprobe_lost_seconds_total{instance="a", slurm_job="812", cause="migration"}
        values: 0+1x20
      - series: commprobe_lost_seconds_total{instance="b", slurm_job="812", cause="cpu-contention"}
        values: 0x10 60x10
    alert_rule_test:
      - alertname: CommprobeJobLosesTime
        eval_time: 8m
      - alertname: CommprobeJobLosesTime
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, slurm_job: "812", cause: cpu-contention}
            exp_annotations:
              summary: Job 812 on a loses up to 25% of its time to cpu-contention.
              description: The agent's log has the finding, with its culprit and its fix.

  - name: a first critical finding alerts at once, a missed scrape does not, and a second finding does
    interval: 1m
    input_series:
      - series: commprobe_findings_total{instance="a", pod_uid="0a1b", cause="stalled-rank", severity="critical"}
        values: _x5 1x14 stale _x3 1x15 2x5
      - series: commprobe_findings_total{instance="a", pod_uid="0a1b", cause="migration", severity="warning"}
        values: 0+1x45
    alert_rule_test:
      - alertname: CommprobeCriticalFinding
        eval_time: 5m
        exp_alerts: &stalled
          - exp_labels: {severity: critical, instance: a, pod_uid: 0a1b, cause: stalled-rank}
            exp_annotations:
              summary: "Job 0a1b on a has a critical finding: stalled-rank."
              description: The agent's log has the finding, with its evidence and its fix.
      - alertname: CommprobeCriticalFinding
        eval_time: 31m
      - alertname: CommprobeCriticalFinding
        eval_time: 42m
        exp_alerts: *stalled

  - name: a tail above a millisecond alerts, and a rarer one does not
    interval: 1m
    input_series:
      - series: commprobe_alpha_seconds_bucket{instance="a", basis="one-way", phase="total", le="0.001"}
        values: 0+950x20
      - series: commprobe_alpha_seconds_bucket{instance="a", basis="one-way", phase="total", le="0.01"}
        values: 0+1000x20
      - series: commprobe_alpha_seconds_bucket{instance="a", basis="one-way", phase="total", le="+Inf"}
        values: 0+1000x20
      - series: commprobe_alpha_seconds_bucket{instance="b", basis="one-way", phase="total", le="0.001"}
        values: 0+999x20
      - series: commprobe_alpha_seconds_bucket{instance="b", basis="one-way", phase="total", le="0.01"}
        values: 0+1000x20
      - series: commprobe_alpha_seconds_bucket{instance="b", basis="one-way", phase="total", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - alertname: CommprobeSlowSteps
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, basis: one-way, phase: total}
            exp_annotations:
              summary: One in a hundred steps of job without a name on a has an α above 1 ms.
              description: Run `commprobe report` on the agent's latest dump.

  - name: the agent's own troubles alert on a, and what is normal on b does not
    interval: 1m
    input_series:
      - series: up{job="commprobe", instance="a"}
        values: 0x20
      - series: up{job="commprobe", instance="b"}
        values: 1x18 0x2
      - series: commprobe_source_up{instance="a", source="sched"}
        values: 0x20
      - series: commprobe_source_up{instance="b", source="uprobe"}
        values: 0x20
      - series: commprobe_lost_events_total{instance="a"}
        values: 0+100x20
      - series: commprobe_lost_events_total{instance="b"}
        values: 0x17 500x3
      - series: commprobe_dumps_skipped_total{instance="a", reason="error"}
        values: 0x10 1x10
      - series: commprobe_dumps_skipped_total{instance="b", reason="rate"}
        values: 0+5x20
    alert_rule_test:
      - alertname: CommprobeAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: commprobe, instance: a}
            exp_annotations:
              summary: The agent on a does not answer.
      - alertname: CommprobeSchedulerUnseen
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, source: sched}
            exp_annotations:
              summary: The agent on a cannot see the scheduler, so it finds few causes.
              description: It needs CAP_BPF, CAP_PERFMON, the host's pids, and Linux 5.10 or later (5.15 on aarch64) with BTF.
      - alertname: CommprobeLosesEvents
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent on a keeps losing events, so its counts are too low.
              description: Give it a CPU that the jobs do not use, and no CPU limit.
      - alertname: CommprobeCannotDump
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: error}
            exp_annotations:
              summary: The agent on a could not keep a dump (error).
              description: Check that --dump-dir is writable and has room, or raise --dump-quota.
