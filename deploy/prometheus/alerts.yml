# The thresholds are starting points: set the first two from what your clients need.
# A batch job fills its queue on purpose and ends when it is done, so four rules leave jobs out.
groups:
  - name: samplepool
    rules:
      - alert: SamplepoolSlowFirstToken
        # A job's rates outlast its gauge by five minutes.
        expr: |
          histogram_quantile(0.95, sum by (model_name, pool, le) (rate(samplepool:time_to_first_token_seconds_bucket[5m]))) > 4
          unless on (model_name, pool) max_over_time(samplepool:job_requests[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 5% of the requests to {{ $labels.pool }} wait over 4 s for their first token.
          action: If they wait in the queue, add replicas. If not, the prompts are long, so add CPUs or shards.

      - alert: SamplepoolQueueBacklog
        expr: |
          max by (model_name, pool) (samplepool:oldest_waiting_request_age_seconds) > 30
          unless on (model_name, pool) samplepool:job_requests > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over 30 s in the queue of {{ $labels.pool }}.
          action: If the KV cache is full, raise kv_cache_tokens. Otherwise add replicas.

      - alert: SamplepoolQueueFull
        expr: |
          sum by (model_name, pool) (rate(samplepool:request_refusals_total{reason="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The queue of {{ $labels.pool }} is full, and requests are refused.
          action: Add replicas or slow the clients. Raising max_queued_requests only helps with bursts.

      - alert: SamplepoolReplicaMissing
        expr: |
          sum by (model_name, pool) (samplepool:healthy_replicas) < sum by (model_name, pool) (samplepool:wanted_replicas)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} has fewer replicas than it should."
          action: Run `samplepool status` for the cause. If a replica has no room, add or repair a node.

      - alert: SamplepoolReplicasRestarting
        # Three or more; increase() extrapolates, so two restarts can read as a little over 2.
        expr: |
          sum by (model_name, pool) (increase(samplepool:replica_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} keeps losing replicas."
          action: The pool's log has the cause of each loss. Look for lost nodes, and for workers out of memory.

      - alert: SamplepoolFrontEndsDying
        expr: |
          sum by (model_name, pool) (increase(samplepool:lost_front_ends_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} keeps losing front ends, and their connections with them."
          action: Look for servers or clients that ran out of memory or were killed. The server's log has each one's exit status.

      - alert: SamplepoolAtMaxReplicas
        expr: |
          max by (model_name, pool) (samplepool:oldest_waiting_request_age_seconds) > 10
          and on (model_name, pool) samplepool:max_replicas > 0
          unless on (model_name, pool) samplepool:healthy_replicas < samplepool:max_replicas
          unless on (model_name, pool) samplepool:job_requests > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} has all the replicas that it may, and requests still wait over 10 s."
          action: Raise max_replicas, and the cluster's limit on nodes.

      - alert: SamplepoolNoReplica
        expr: |
          sum by (model_name, pool) (samplepool:healthy_replicas) == 0
          and sum by (model_name, pool) (samplepool:wanted_replicas) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} has no replica, so every request waits."
          action: Run `samplepool status` for the cause, and `ray status` to see whether the workers are there.

      - alert: SamplepoolRequestsFailing
        expr: |
          sum by (model_name, pool) (rate(samplepool:request_failures_total[5m]))
            / sum by (model_name, pool) (rate(samplepool:e2e_request_latency_seconds_count[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests that {{ $labels.pool }} admits end in an error.
          action: Find the reason on the dashboard, then the requests by their ids in the pool's log.

      - alert: SamplepoolGone
        # By the pool's name and not by `up`, since a deleted pod is no longer a target at all.
        # A pool that comes back with another model has not gone.
        expr: |
          max by (pool) (max_over_time(samplepool:wanted_replicas[6h]))
          unless on (pool) samplepool:wanted_replicas
          unless on (pool) max_over_time(samplepool:job_requests[6h]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} has stopped, or cannot be scraped."
          action: Check its process and the head node, and start it again. If you removed it, silence this for 6 hours.
