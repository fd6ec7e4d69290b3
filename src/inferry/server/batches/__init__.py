"""Uploaded files and the batches that run them, kept on disk across restarts."""
