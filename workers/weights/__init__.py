"""Where weights come from, and how a shard holds them."""
