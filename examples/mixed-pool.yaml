# samplepool serve MODEL --address auto --config examples/mixed-pool.yaml
max_num_seqs: 128
replica_groups:
  - name: gpus
    device: cuda
    data_parallel_size: 2
  - name: chips
    device: tpu
    tensor_parallel_size: 4
