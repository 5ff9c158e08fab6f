"""What the pool knows of a model: config, tokenizer, chat template and the weights' identity."""
