"""The HTTP server. It only translates: the session does the work."""
