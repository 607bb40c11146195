# Alerting rules for Borehole's metrics. docs/alerts.md explains them.
# If the agents have --alertmanager, leave the first rule out, or each finding alerts twice.
groups:
  - name: borehole
    rules:
      # Every agent of a cluster has the same findings, so this gives one alert for one fault.
      - alert: BoreholeFinding
        expr: max without (instance, pod) (borehole_finding) == 1
        annotations:
          summary: "{{ $labels.cause }}: {{ $labels.subject }}"
          description: Run `borehole analyze --since 15m` on one of the nodes, with --cluster if it has peers.

      # The next two are for what no finding has explained, as on an agent whose history is off.
      - alert: BoreholeDriveCallHangs
        expr: borehole_drive_oldest_call_age_seconds > 60 unless on (job) borehole_finding
        labels:
          severity: critical
        annotations:
          summary: A file call on {{ $labels.device }} of {{ $labels.instance }} has not returned for over a minute.
          description: Run `borehole top` on that node, and read the kernel's log.

      - alert: BoreholePeerCallHangs
        expr: max by (job, peer) (borehole_peer_oldest_call_age_seconds) > 60 unless on (job) borehole_finding
        labels:
          severity: critical
        annotations:
          summary: A request has been waiting for {{ $labels.peer }} for over a minute.
          description: Run `borehole top --cluster`.

      - alert: BoreholeHistoryNotWritten
        expr: borehole_history_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.instance }} cannot write its history.
          description: Run `borehole status` on that node, which gives the cause and the fix.

      - alert: BoreholeLosesEvents
        expr: rate(borehole_losses_total{cause="ring_full"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.instance }} cannot keep up, so some requests are not counted.
          description: Give the agent more CPU, or lower its sample rates.
