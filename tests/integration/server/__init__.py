"""A package, so that its shared server stops before the other tests start."""
