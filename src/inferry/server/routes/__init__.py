"""The routes that need the server's own state, such as its files, or that describe the server."""
