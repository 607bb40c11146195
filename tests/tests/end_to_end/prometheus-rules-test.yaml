# For `promtool test rules`.
rule_files: [../../../deploy/prometheus-rules.yaml]
evaluation_interval: 1m
tests:
  - name: two agents with one finding raise one alert, and the hung call adds none
    interval: 1m
    input_series:
      - series: borehole_finding{job="b", instance="n1", cause="hang", subject="n3:/d", severity="critical"}
        values: 1 1 stale
      - series: borehole_finding{job="b", instance="n3", cause="hang", subject="n3:/d", severity="critical"}
        values: 1 1 stale
      - series: borehole_drive_oldest_call_age_seconds{job="b", instance="n3", device="sdb"}
        values: 30 90 0
      - series: borehole_peer_oldest_call_age_seconds{job="b", instance="n1", peer="n3"}
        values: 30 90 0
    promql_expr_test:
      - expr: ALERTS
        eval_time: 1m
        exp_samples:
          - labels: ALERTS{alertname="BoreholeFinding", alertstate="firing", job="b", cause="hang", subject="n3:/d", severity="critical"}
            value: 1
      - expr: ALERTS
        eval_time: 2m
        exp_samples: []

  - name: calls that hang with no finding alert by themselves
    interval: 1m
    input_series:
      - series: borehole_drive_oldest_call_age_seconds{job="b", instance="n3", device="sdb"}
        values: 30 90
      - series: borehole_peer_oldest_call_age_seconds{job="b", instance="n1", peer="n3"}
        values: 30 90
      - series: borehole_peer_oldest_call_age_seconds{job="b", instance="n2", peer="n3"}
        values: 30 80
    promql_expr_test:
      - expr: ALERTS
        eval_time: 0m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="BoreholeDriveCallHangs"}', value: 1}
          - {labels: '{alertname="BoreholePeerCallHangs"}', value: 1}

  - name: the agent's own trouble alerts only when it lasts
    interval: 1m
    input_series:
      - series: borehole_history_up{job="b", instance="n1"}
        values: 0x20
      - series: borehole_losses_total{job="b", instance="n1", cause="ring_full"}
        values: 0+10x20
      - series: borehole_losses_total{job="b", instance="n2", cause="hop_unjoined"}
        values: 0+10x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="BoreholeHistoryNotWritten", instance="n1"}', value: 1}
          - {labels: '{alertname="BoreholeLosesEvents", instance="n1"}', value: 1}
