# promtool test rules deploy/prometheus/alerts_test.yml
# Each check lists every alert that fires, so the other pools and the other rules must be silent.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: Slow first tokens fire for a server, and not for a job
    interval: 1m
    input_series:
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="slow", le="4.0"}
        values: 0+94x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="slow", le="6.0"}
        values: 0+100x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="slow", le="+Inf"}
        values: 0+100x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="quick", le="4.0"}
        values: 0+96x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="quick", le="6.0"}
        values: 0+100x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="quick", le="+Inf"}
        values: 0+100x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="4.0"}
        values: 0+0x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="6.0"}
        values: 0+100x20
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="+Inf"}
        values: 0+100x20
      - series: samplepool:job_requests{model_name="m", pool="job", state="done"}
        values: 1+1x20
    promql_expr_test:
      - eval_time: 9m
        expr: &firing count by (alertname, pool) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolSlowFirstToken", pool="slow"}', value: 1}

  - name: A lasting backlog fires, and a burst or a job's does not
    interval: 1m
    input_series:
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="behind"}
        values: 31x10 0
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="busy"}
        values: 29x11
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="burst"}
        values: 0x3 90x3 0x3
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="job"}
        values: 900x11
      - series: samplepool:job_requests{model_name="m", pool="job", state="done"}
        values: 1+1x20
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolQueueBacklog", pool="behind"}', value: 1}
      - eval_time: 11m
        expr: *firing
        exp_samples: []

  - name: Lasting refusals for room fire, and a burst or a client's mistakes do not
    interval: 1m
    input_series:
      - series: samplepool:request_refusals_total{model_name="m", pool="full", reason="queue_full"}
        values: 0+1x10
      - series: samplepool:request_refusals_total{model_name="m", pool="burst", reason="queue_full"}
        values: 0x4 500x5
      - series: samplepool:request_refusals_total{model_name="m", pool="misused", reason="invalid_request"}
        values: 0+100x10
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolQueueFull", pool="full"}', value: 1}

  - name: A replica that stays away fires, and one that is rebuilt does not
    interval: 1m
    input_series:
      - series: samplepool:healthy_replicas{model_name="m", pool="short"}
        values: 2 1x14 2
      - series: samplepool:wanted_replicas{model_name="m", pool="short"}
        values: 2x16
      - series: samplepool:healthy_replicas{model_name="m", pool="rebuilt"}
        values: 2x9 1x3 2x2
      - series: samplepool:wanted_replicas{model_name="m", pool="rebuilt"}
        values: 2x16
    promql_expr_test:
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolReplicaMissing", pool="short"}', value: 1}
      - eval_time: 16m
        expr: *firing
        exp_samples: []

  - name: Three restarts in half an hour fire, and two do not
    interval: 1m
    input_series:
      - series: samplepool:replica_restarts_total{model_name="m", pool="flapping", replica="0", device="cpu"}
        values: 0x4 1x4 2x50
      - series: samplepool:replica_restarts_total{model_name="m", pool="flapping", replica="1", device="cpu"}
        values: 0x14 1x45
      - series: samplepool:replica_restarts_total{model_name="m", pool="unlucky", replica="0", device="cpu"}
        values: 0x4 1x4 2x50
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolReplicasRestarting", pool="flapping"}', value: 1}
      - eval_time: 40m
        expr: *firing
        exp_samples: []

  - name: Having no replica fires, unless the pool was scaled to zero
    interval: 1m
    input_series:
      - series: samplepool:healthy_replicas{model_name="m", pool="down"}
        values: 1 0x5
      - series: samplepool:wanted_replicas{model_name="m", pool="down"}
        values: 1x6
      - series: samplepool:healthy_replicas{model_name="m", pool="parked"}
        values: 1 0x5
      - series: samplepool:wanted_replicas{model_name="m", pool="parked"}
        values: 1 0x5
    promql_expr_test:
      - eval_time: 2m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolNoReplica", pool="down"}', value: 1}

  - name: Failures fire by their share, and an idle pool is silent
    interval: 1m
    input_series:
      - series: samplepool:request_failures_total{model_name="m", pool="failing", reason="worker_died"}
        values: 0+2x15
      - series: samplepool:e2e_request_latency_seconds_count{model_name="m", pool="failing"}
        values: 0+100x15
      - series: samplepool:request_failures_total{model_name="m", pool="large", reason="worker_died"}
        values: 0+9x15
      - series: samplepool:e2e_request_latency_seconds_count{model_name="m", pool="large"}
        values: 0+1000x15
      - series: samplepool:request_failures_total{model_name="m", pool="idle", reason="worker_died"}
        values: 7x15
      - series: samplepool:e2e_request_latency_seconds_count{model_name="m", pool="idle"}
        values: 7x15
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples: []
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolRequestsFailing", pool="failing"}', value: 1}

  - name: A server that vanishes fires, and one that moves or a job that ends does not
    interval: 1m
    input_series:
      - series: samplepool:wanted_replicas{model_name="m", pool="lost"}
        values: 1x3 stale
      - series: samplepool:wanted_replicas{model_name="m", pool="moved", instance="old"}
        values: 1x3 stale
      - series: samplepool:wanted_replicas{model_name="m", pool="moved", instance="new"}
        values: _x5 1x400
      - series: samplepool:wanted_replicas{model_name="m", pool="job"}
        values: 1x3 stale
      - series: samplepool:job_requests{model_name="m", pool="job", state="done"}
        values: 1+1x3 stale
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples: []
      - eval_time: 7m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolGone", pool="lost"}', value: 1}
      - eval_time: 5h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolGone", pool="lost"}', value: 1}
      - eval_time: 370m
        expr: *firing
        exp_samples: []

  - name: Three lost front ends fire, and one does not
    interval: 1m
    input_series:
      - series: samplepool:lost_front_ends_total{model_name="m", pool="dying"}
        values: 0x5 1x5 2x5 3x20
      - series: samplepool:lost_front_ends_total{model_name="m", pool="once"}
        values: 0x5 1x32
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolFrontEndsDying", pool="dying"}', value: 1}

  - name: A queue fires at the most replicas, and not while the pool can grow or does not scale
    interval: 1m
    input_series:
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="full"}
        values: 20x20
      - series: samplepool:healthy_replicas{model_name="m", pool="full"}
        values: 4x20
      - series: samplepool:max_replicas{model_name="m", pool="full"}
        values: 4x20
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="growing"}
        values: 20x20
      - series: samplepool:healthy_replicas{model_name="m", pool="growing"}
        values: 3x20
      - series: samplepool:max_replicas{model_name="m", pool="growing"}
        values: 4x20
      - series: samplepool:oldest_waiting_request_age_seconds{model_name="m", pool="fixed"}
        values: 20x20
      - series: samplepool:healthy_replicas{model_name="m", pool="fixed"}
        values: 4x20
      - series: samplepool:max_replicas{model_name="m", pool="fixed"}
        values: 0x20
    promql_expr_test:
      - eval_time: 14m
        expr: *firing
        exp_samples: []
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SamplepoolAtMaxReplicas", pool="full"}', value: 1}

  - name: A change of model and the end of a slow job leave no alert even pending
    interval: 1m
    input_series:
      - series: samplepool:wanted_replicas{model_name="old", pool="api"}
        values: 1x3 stale
      - series: samplepool:wanted_replicas{model_name="new", pool="api"}
        values: _x3 1x30
      - series: samplepool:job_requests{model_name="m", pool="job", state="done"}
        values: 1+1x10 stale
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="4.0"}
        values: 0x10 stale
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="6.0"}
        values: 0+100x10 stale
      - series: samplepool:time_to_first_token_seconds_bucket{model_name="m", pool="job", le="+Inf"}
        values: 0+100x10 stale
    promql_expr_test:
      - {eval_time: 12m, expr: ALERTS, exp_samples: []}
      - {eval_time: 25m, expr: ALERTS, exp_samples: []}
