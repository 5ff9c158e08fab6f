# samplepool serve MODEL --api-keys-file api-keys.yaml
# Make your own keys, for example with `openssl rand -hex 32`.
- key: example-key-for-the-trainer
  tenant: training
  admin: true
- key: example-key-for-evaluations
  tenant: évaluations
  max_concurrent_requests: 64
