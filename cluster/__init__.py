"""The pool and all that runs it. docs/architecture.md has a map of the folders."""
