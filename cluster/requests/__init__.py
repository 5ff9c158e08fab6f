"""A request from its admission to its text."""
