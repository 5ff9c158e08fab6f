"""Placing replicas on nodes, supervising them, and recovering when one is lost."""
