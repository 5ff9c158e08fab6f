"""OpenAI's request and response formats, for the server and for jobs."""
