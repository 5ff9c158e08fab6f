"""One replica's loop, with its scheduler and KV blocks."""
