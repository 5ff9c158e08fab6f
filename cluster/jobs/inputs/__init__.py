"""Read a job's input, in any of its formats, as numbered entries."""
