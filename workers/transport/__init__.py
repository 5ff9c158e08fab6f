"""How a replica's processes exchange data without Ray."""
