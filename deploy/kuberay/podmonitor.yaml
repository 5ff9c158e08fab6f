# Has the Prometheus Operator scrape the pools of this namespace. A pool has one endpoint, on the
# head. The port named `metrics` is Ray's own, and has none of samplepool's series.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: samplepool
  labels:
    release: prometheus # Whatever your Prometheus's podMonitorSelector asks for.
spec:
  selector:
    matchLabels: {app: samplepool}
  podMetricsEndpoints:
    - {port: serve, interval: 15s}
    - {port: pool-metrics, interval: 15s}
