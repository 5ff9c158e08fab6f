tensor_parallel_size: 2
temperature: 0.8
top_p: 0.95
max_tokens: 32
seed: 1
