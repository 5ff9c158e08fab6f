# The HTTP server, at samplepool-api-serve-svc:8000. Its API key is in the secret samplepool-api-key.
# As it stands it uses CPU workers. docs/deployment.md has the settings for GPU, TPU and mixed pools.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: samplepool-api
spec:
  serveConfigV2: |
    applications:
      - name: samplepool
        import_path: samplepool.ray_serve:build_app
        route_prefix: /
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: smollm2
          name: api
          data_parallel_size: 2
          tensor_parallel_size: 2
          cpus_per_shard: 2
          min_replicas: 1
          placement_timeout: 900
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # No shards here: the head runs the pool's own process.
      template:
        metadata:
          labels: {app: samplepool}
        spec:
          containers:
            - name: ray
              image: &image samplepool:0.1.0
              resources:
                limits: {cpu: 2, memory: 8Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env:
                - name: SAMPLEPOOL_API_KEY
                  valueFrom: {secretKeyRef: {name: samplepool-api-key, key: key}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 16
        template:
          spec:
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: 4, memory: 8Gi}
      # These two groups need an image that was built with EXTRAS.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists}]
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 2}
      - groupName: tpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 2x2
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: 8, memory: 16Gi, google.com/tpu: 4}
