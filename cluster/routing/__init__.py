"""The queues, and the choice of a replica for each request."""
