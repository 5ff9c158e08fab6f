# A standing cluster, for deploy/submit-job or your own Ray programs.
# As it stands it uses CPU workers. docs/deployment.md has the settings for GPU, TPU and mixed pools.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: samplepool
spec:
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
              - {name: pool-metrics, containerPort: 9400}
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
