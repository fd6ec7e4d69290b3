"""A file for each family of routes that needs nothing of the server but its models."""
