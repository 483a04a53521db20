# Each pipeline is one Prometheus job. docs/monitoring.md says what to do about each alert.
groups:
  - name: moodwire
    rules:
      # Discovery drops a worker that is gone, so pipelines are remembered from the last day's samples.
      - alert: MoodwirePipelineDown
        expr: |
          (group by (job) (last_over_time(moodwire_ready[1d])) unless on (job) moodwire_ready == 1)
          or on () absent(moodwire_ready)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: 'No worker of {{ or $labels.job "any pipeline" }} is ready, so nothing is being labelled.'

      - alert: MoodwireWorkerDown
        expr: |
          (moodwire_ready == 0 or up == 0) and on (job) moodwire_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} of {{ $labels.job }} is not ready, or does not answer."

      - alert: MoodwireDeadLetterFlood
        expr: |
          sum by (job) (increase(moodwire_messages_total{outcome="dead_letter"}[10m]))
            / sum by (job) (increase(moodwire_messages_total[10m])) > 0.05
          and sum by (job) (increase(moodwire_messages_total{outcome="dead_letter"}[10m])) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the input of {{ $labels.job }} becomes dead letters."

      # Not `increase`: most losses are found as a worker starts, so its first sample already holds them.
      - alert: MoodwireOffsetsLost
        expr: |
          moodwire_lost_offsets_total > 0
          unless moodwire_lost_offsets_total == last_over_time(moodwire_lost_offsets_total[1h] offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "Kafka deleted input of {{ $labels.job }} before it was labelled."

      - alert: MoodwireDeletionsDropped
        expr: sum by (job) (increase(moodwire_deletions_total{outcome="dropped"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot write its deletion topic, so deleted posts are still counted."

      # A partition's series moves between workers, and can be on two of them for one scrape.
      - record: job:moodwire_lag_records:sum
        expr: sum by (job) (max by (job, topic, partition) (moodwire_lag_records))

      - alert: MoodwireFallingBehind
        expr: |
          job:moodwire_lag_records:sum > 10000
          unless deriv(job:moodwire_lag_records:sum[10m]) < 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanize }} records behind, and is not catching up."

      - alert: MoodwireNoInput
        expr: |
          sum by (job) (increase(moodwire_messages_total[30m])) == 0 and on (job) moodwire_ready == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.job }} are ready, but no message reaches them."

      - alert: MoodwireKafkaErrors
        expr: increase(moodwire_restarts_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} of {{ $labels.job }} keeps starting again after Kafka errors."

      - alert: MoodwireModelRefused
        expr: max by (job) (moodwire_model_fallback) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.job }} serve another model than the store's current one."

      - alert: MoodwireStoreUnreachable
        expr: min by (job) (moodwire_store_reachable) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.job }} cannot read the model store."

      - alert: MoodwireVocabularyDrift
        expr: |
          sum by (job, model) (increase(moodwire_model_unknown_tokens_total[1h]))
            / (sum by (job, model) (increase(moodwire_model_tokens_total[1h])) > 10000)
            - max by (job, model) (moodwire_reference_unknown_token_share) > 0.15
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} of {{ $labels.job }} meets far more unknown words than its card says."

  # moodwire_subject_events_total excludes reposts, so one popular post cannot raise this alert.
  # The sums below count on this interval: each message is in 15 samples of a 15-minute increase.
  - name: moodwire-subjects
    interval: 1m
    rules:
      - record: job_subject:moodwire_labelled:increase15m
        expr: sum by (job, subject) (increase(moodwire_subject_events_total{label!="unknown"}[15m]))

      - record: job_subject:moodwire_negative:increase15m
        expr: sum by (job, subject) (increase(moodwire_subject_events_total{label="negative"}[15m]))

      # A subject's own level is that of the day before, without the last half hour, in which a rise would be.
      - record: job_subject:moodwire_labelled:increase1d
        expr: sum_over_time(job_subject:moodwire_labelled:increase15m[1d] offset 30m) / 15

      - record: job_subject:moodwire_negative_share:rise
        expr: |
          job_subject:moodwire_negative:increase15m / (job_subject:moodwire_labelled:increase15m >= 50)
            - sum_over_time(job_subject:moodwire_negative:increase15m[1d] offset 30m) / 15
              / (job_subject:moodwire_labelled:increase1d >= 100)

      # The second bound is four times the largest standard error that a difference of two such shares can have.
      - alert: MoodwireSubjectTurnedNegative
        expr: |
          job_subject:moodwire_negative_share:rise > 0.15
            > 2 * sqrt(1 / job_subject:moodwire_labelled:increase15m + 1 / job_subject:moodwire_labelled:increase1d)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The share of negatives about {{ $labels.subject }} in {{ $labels.job }} is well above its usual level."
          rise: "{{ $value | humanizePercentage }}"
