# Alerts show on http://localhost:9093 and go nowhere else. To be paged, give the receiver a destination.
route:
  receiver: on-call
  group_by: [alertname]
  group_wait: 10s
receivers:
  - name: on-call
