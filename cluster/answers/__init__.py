"""How a model writes reasoning and tool calls, and how the pool reads them."""
