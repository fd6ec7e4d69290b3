"""A file for each family of routes."""
