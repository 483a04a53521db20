# For `promtool test rules`. A check without `exp_alerts` expects silence.
rule_files: [../../../monitoring/alerts.yml]
tests:
  - name: workers that turn unready, or vanish from discovery
    interval: 1m
    input_series:
      - {series: 'moodwire_ready{job="good", instance="a"}', values: 1x5 0 0 1x30}
      - {series: 'moodwire_ready{job="good", instance="scaled-away"}', values: 1x5 stale}
      - {series: 'moodwire_ready{job="unready", instance="a"}', values: 1x5 0x30}
      - {series: 'moodwire_ready{job="gone", instance="a"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: MoodwirePipelineDown, eval_time: 7m}
      - {alertname: MoodwireWorkerDown, eval_time: 20m}
      - alertname: MoodwirePipelineDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: unready, severity: critical}
            exp_annotations: {summary: "No worker of unready is ready, so nothing is being labelled."}
          - exp_labels: {job: gone, severity: critical}
            exp_annotations: {summary: "No worker of gone is ready, so nothing is being labelled."}

  - name: no worker was ever seen
    interval: 1m
    alert_rule_test:
      - alertname: MoodwirePipelineDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker of any pipeline is ready, so nothing is being labelled."}

  - name: some workers of several
    interval: 1m
    input_series:
      - {series: 'moodwire_ready{job="bad", instance="a"}', values: 1x20}
      - {series: 'moodwire_ready{job="bad", instance="b"}', values: 1x5 0x15}
      - {series: 'up{job="bad", instance="c"}', values: 1x5 0x15}
      - {series: 'up{job="good", instance="no-worker"}', values: 0x20}
    alert_rule_test:
      - {alertname: MoodwirePipelineDown, eval_time: 15m}
      - {alertname: MoodwireWorkerDown, eval_time: 9m}
      - alertname: MoodwireWorkerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: bad, instance: b, severity: warning}
            exp_annotations: {summary: "Worker b of bad is not ready, or does not answer."}
          - exp_labels: {job: bad, instance: c, severity: warning}
            exp_annotations: {summary: "Worker c of bad is not ready, or does not answer."}

  - name: deletions that are dropped until an ACL is granted
    interval: 1m
    input_series:
      - {series: 'moodwire_deletions_total{job="bad", outcome="dropped"}', values: 0x10 1+1x9 10x70}
      - {series: 'moodwire_deletions_total{job="good", outcome="dropped"}', values: 0x90}
      - {series: 'moodwire_deletions_total{job="good", outcome="written"}', values: 0+5x90}
    alert_rule_test:
      - {alertname: MoodwireDeletionsDropped, eval_time: 9m}
      - alertname: MoodwireDeletionsDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "bad cannot write its deletion topic, so deleted posts are still counted."}
      - {alertname: MoodwireDeletionsDropped, eval_time: 85m}

  - name: a format change upstream, and its repair
    interval: 1m
    input_series:
      - {series: 'moodwire_messages_total{job="bad", outcome="event"}', values: 0+1000x10 10000x19 11000+1000x20}
      - {series: 'moodwire_messages_total{job="bad", outcome="dead_letter"}', values: 0x10 1000+1000x19 20000x20}
      - {series: 'moodwire_messages_total{job="good", outcome="event"}', values: 0+960x50}
      - {series: 'moodwire_messages_total{job="good", outcome="dead_letter"}', values: 0+40x50}
      - {series: 'moodwire_messages_total{job="trickle", outcome="event"}', values: 0+1x50}
      - {series: 'moodwire_messages_total{job="trickle", outcome="dead_letter"}', values: 0x20 3x30}
    alert_rule_test:
      - {alertname: MoodwireDeadLetterFlood, eval_time: 10m}
      - alertname: MoodwireDeadLetterFlood
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations: {summary: "100% of the input of bad becomes dead letters."}
      - {alertname: MoodwireDeadLetterFlood, eval_time: 45m}

  - name: offsets lost while running, and before a worker's first scrape
    interval: 1m
    input_series:
      - {series: 'moodwire_lost_offsets_total{job="good"}', values: 0x100}
      - {series: 'moodwire_lost_offsets_total{job="running"}', values: 0x9 70x90}
      - {series: 'moodwire_lost_offsets_total{job="starting"}', values: _x10 70x90}
    alert_rule_test:
      - {alertname: MoodwireOffsetsLost, eval_time: 5m}
      - alertname: MoodwireOffsetsLost
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: running, severity: critical}
            exp_annotations: {summary: "Kafka deleted input of running before it was labelled."}
          - exp_labels: {job: starting, severity: critical}
            exp_annotations: {summary: "Kafka deleted input of starting before it was labelled."}
      - {alertname: MoodwireOffsetsLost, eval_time: 75m}

  - name: lag that grows, stands, drains, or is reported twice
    interval: 1m
    input_series:
      - {series: 'moodwire_lag_records{job="growing", partition="0"}', values: 0+1000x30}
      - {series: 'moodwire_lag_records{job="growing", partition="1"}', values: 0+1000x30}
      - {series: 'moodwire_lag_records{job="stuck", partition="0"}', values: 20000x30}
      - {series: 'moodwire_lag_records{job="draining", partition="0"}', values: 900000-10000x30}
      - {series: 'moodwire_lag_records{job="good", partition="0", instance="a"}', values: 6000x30}
      - {series: 'moodwire_lag_records{job="good", partition="0", instance="b"}', values: 6000x30}
    alert_rule_test:
      - {alertname: MoodwireFallingBehind, eval_time: 8m}
      - alertname: MoodwireFallingBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: growing, severity: warning}
            exp_annotations: {summary: "growing is 40k records behind, and is not catching up."}
          - exp_labels: {job: stuck, severity: warning}
            exp_annotations: {summary: "stuck is 20k records behind, and is not catching up."}

  - name: the feed stops
    interval: 1m
    input_series:
      - {series: 'moodwire_messages_total{job="bad"}', values: 0+10x10 100x70}
      - {series: 'moodwire_ready{job="bad"}', values: 1x80}
      - {series: 'moodwire_messages_total{job="good"}', values: 0+1x80}
      - {series: 'moodwire_ready{job="good"}', values: 1x80}
    alert_rule_test:
      - {alertname: MoodwireNoInput, eval_time: 60m}
      - alertname: MoodwireNoInput
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "The workers of bad are ready, but no message reaches them."}

  - name: errors that go on, beside one broker restart
    interval: 1m
    input_series:
      - {series: 'moodwire_restarts_total{job="bad", instance="a"}', values: 0+1x30}
      - {series: 'moodwire_restarts_total{job="good", instance="a"}', values: 0x4 20x25}
    alert_rule_test:
      - {alertname: MoodwireKafkaErrors, eval_time: 8m}
      - alertname: MoodwireKafkaErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, instance: a, severity: warning}
            exp_annotations: {summary: "Worker a of bad keeps starting again after Kafka errors."}

  - name: trouble with the model store
    interval: 1m
    input_series:
      - {series: 'moodwire_model_fallback{job="bad", instance="a"}', values: 0x5 1x20}
      - {series: 'moodwire_model_fallback{job="bad", instance="b"}', values: 0x25}
      - {series: 'moodwire_model_fallback{job="good"}', values: 0x25}
      - {series: 'moodwire_store_reachable{job="bad", instance="a"}', values: 1x5 0x20}
      - {series: 'moodwire_store_reachable{job="bad", instance="b"}', values: 1x25}
      - {series: 'moodwire_store_reachable{job="good"}', values: 1x15 0x10}
    alert_rule_test:
      - {alertname: MoodwireModelRefused, eval_time: 5m}
      - {alertname: MoodwireStoreUnreachable, eval_time: 12m}
      - alertname: MoodwireModelRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "Workers of bad serve another model than the store's current one."}
      - alertname: MoodwireStoreUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "Workers of bad cannot read the model store."}

  - name: unknown words, judged against each model's own card
    interval: 1m
    input_series:
      - {series: 'moodwire_model_tokens_total{job="bad", model="m"}', values: 0+1000x60}
      - {series: 'moodwire_model_unknown_tokens_total{job="bad", model="m"}', values: 0+300x60}
      - {series: 'moodwire_reference_unknown_token_share{job="bad", model="m"}', values: 0.05x60}
      - {series: 'moodwire_model_tokens_total{job="good", model="n"}', values: 0+1000x60}
      - {series: 'moodwire_model_unknown_tokens_total{job="good", model="n"}', values: 0+300x60}
      - {series: 'moodwire_reference_unknown_token_share{job="good", model="n"}', values: 0.25x60}
      - {series: 'moodwire_model_tokens_total{job="trickle", model="m"}', values: 0+10x60}
      - {series: 'moodwire_model_unknown_tokens_total{job="trickle", model="m"}', values: 0+9x60}
      - {series: 'moodwire_reference_unknown_token_share{job="trickle", model="m"}', values: 0.05x60}
    alert_rule_test:
      - {alertname: MoodwireVocabularyDrift, eval_time: 30m}
      - alertname: MoodwireVocabularyDrift
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: bad, model: m, severity: warning}
            exp_annotations: {summary: "Model m of bad meets far more unknown words than its card says."}

  - name: a subject turns bad after three hours, beside others that give no cause
    interval: 1m
    input_series:
      # From 20% to 60% negative, on two workers of which one restarts.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="turns", label="negative"}', values: 0+2x180 366+6x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="turns", label="positive"}', values: 0+8x180 1444+4x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="b", subject="turns", label="negative"}', values: 0+2x100 2+2x79 166+6x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="b", subject="turns", label="neutral"}', values: 0+8x100 8+8x79 644+4x60}
      # Always 90% negative, and suddenly ten times as loud.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="disliked", label="negative"}', values: 0+18x180 3420+180x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="disliked", label="positive"}', values: 0+2x180 380+20x60}
      # All negative, but on only 30 messages in 15 minutes.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="rare", label="negative"}', values: 0+0x180 2+2x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="rare", label="positive"}', values: 0+2x180 360+0x60}
      # From 25% to 50%, which 60 messages can show by chance.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="unsure", label="negative"}', values: 0+1x180 182+2x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="unsure", label="positive"}', values: 0+3x180 542+2x60}
      # From 20% to 30%: certain, but small.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="slight", label="negative"}', values: 0+200x180 36300+300x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="slight", label="positive"}', values: 0+800x180 144700+700x60}
      # Only its texts in other languages stop.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="foreign", label="negative"}', values: 0+10x180 1810+10x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="foreign", label="positive"}', values: 0+10x180 1810+10x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="foreign", label="unknown"}', values: 0+80x180 14400+0x60}
      # It has no level of its own yet.
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="new", label="negative"}', values: _x180 0+50x60}
      - {series: 'moodwire_subject_events_total{job="brands", instance="a", subject="new", label="positive"}', values: _x180 0+5x60}
    alert_rule_test:
      - {alertname: MoodwireSubjectTurnedNegative, eval_time: 185m}
      - alertname: MoodwireSubjectTurnedNegative
        eval_time: 200m
        exp_alerts:
          - exp_labels: {job: brands, subject: turns, severity: warning}
            exp_annotations:
              summary: The share of negatives about turns in brands is well above its usual level.
              rise: 40%
    promql_expr_test:
      - expr: group by (subject) (last_over_time(ALERTS{alertname="MoodwireSubjectTurnedNegative"}[4h]))
        eval_time: 240m
        exp_samples: [{labels: '{subject="turns"}', value: 1}]
