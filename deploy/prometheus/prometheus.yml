# prometheus --config.file=deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One target covers a whole pool. A server's is its own port, and a job's is --metrics-port.
  - job_name: samplepool
    static_configs:
      - targets: ["127.0.0.1:8000", "127.0.0.1:9400"]
