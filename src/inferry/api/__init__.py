"""The public Python API: a session and its handles."""
