"""How matrices lie in memory, and the inner loops that multiply by them."""
