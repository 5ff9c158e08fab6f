"""`samplepool verify`: check a job's output against its input."""
