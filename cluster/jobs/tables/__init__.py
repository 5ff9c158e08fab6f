"""Results as a table that keeps the input's columns: in a job's output, and in Ray Data."""
