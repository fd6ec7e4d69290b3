"""The chat of `inferry run`, and how replies are shown. All of it is slow to import."""
