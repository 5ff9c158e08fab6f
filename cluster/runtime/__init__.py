"""Ray: this process's session, the local head, calls to actors, and Ray's private names."""
