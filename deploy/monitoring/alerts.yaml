# Prometheus rules. docs/deployment.md says what to do when each fires.
groups:
  - name: runyard
    rules:
      - alert: RunyardProcessDown
        expr: up{job="runyard"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has not answered a scrape for 5 minutes."}
      - alert: RunyardNoOrchestrator
        expr: absent(runyard_runs_active)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No orchestrator reports, so no run can start."}
      - alert: RunyardRunsFailing
        expr: |
          sum(rate(runyard_runs_finished_total{state="failed"}[10m])) / sum(rate(runyard_runs_finished_total[10m])) > 0.1
          and sum(increase(runyard_runs_finished_total{state="failed"}[10m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of runs fail."}
      - alert: RunyardQueueStuck
        # Every replica reports the whole database's queue.
        expr: max(runyard_queue_age_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A ready run has had no owner for {{ $value | humanizeDuration }}."}
      - alert: RunyardQueueFull
        expr: sum(rate(runyard_runs_refused_total[5m])) > 0
        # One burst falls out of the window before this passes.
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The queue is full, and {{ $value | humanize }} runs a second are refused."}
      - alert: RunyardTakeovers
        expr: sum(increase(runyard_takeovers_total[10m])) > 0
        # One crash is absorbed, and falls out of the window before this passes.
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Orchestrators keep dying or freezing."}
      - alert: RunyardModelResting
        expr: max by (model) (avg_over_time(runyard_model_breaker_open[10m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} rests more than half of the time."}
      - alert: RunyardSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (le, model) (rate(runyard_model_time_to_first_token_seconds_bucket[10m]))) > 15
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} takes {{ $value | humanizeDuration }} to start one answer in twenty."}
      - alert: RunyardToolFailing
        expr: |
          sum by (tool) (rate(runyard_tool_duration_seconds_count{outcome!="succeeded"}[10m]))
            / sum by (tool) (rate(runyard_tool_duration_seconds_count[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.tool }} do not succeed."}
      - alert: RunyardApprovalsWaiting
        expr: max(runyard_approvals_pending) > 20
        for: 4h
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} approvals wait for a person."}
      - alert: RunyardSpendJump
        # Averaged over the hours that have data, or steady spending would look like a jump on the first day.
        expr: |
          sum(increase(runyard_model_cost_usd_total[1h])) > 10
          and sum(increase(runyard_model_cost_usd_total[1h]))
            > 5 * avg_over_time(sum(increase(runyard_model_cost_usd_total[1h]))[1d:1h] offset 1h)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Models cost {{ $value | humanize }} USD in an hour, five times the last day's rate."}
