"""Keep one caller of the server from taking the memory or the threads that others need."""
