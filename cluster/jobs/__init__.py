"""Batch jobs: files of requests in, and a file of responses out."""
