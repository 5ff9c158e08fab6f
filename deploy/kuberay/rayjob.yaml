# A batch job on a cluster of its own. It reads requests.jsonl from the claim samplepool-data.
# As it stands it uses CPU workers. docs/deployment.md has the settings for GPU, TPU and mixed pools.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: samplepool-job
spec:
  entrypoint: >-
    samplepool run HuggingFaceTB/SmolLM2-135M-Instruct
    --input /data/requests.jsonl --output /data/results.jsonl --name job --seed 1
    --data-parallel-size 2 --tensor-parallel-size 2 --cpus-per-shard 2
    --min-replicas 1 --placement-timeout 900
    --metrics-host 0.0.0.0 --metrics-port 9400
  backoffLimit: 2 # A retry gets a new cluster, and resumes from what /data holds.
  preRunningDeadlineSeconds: 1800 # KubeRay starts the job only when every worker is up.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
              volumeMounts: [{name: data, mountPath: /data}]
          securityContext: {fsGroup: 1000} # The image's user may write to the volume.
          volumes: [{name: data, persistentVolumeClaim: {claimName: samplepool-data}}]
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
