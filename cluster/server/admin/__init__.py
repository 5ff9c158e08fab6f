"""The routes with which a trainer pauses a server and changes its weights."""
