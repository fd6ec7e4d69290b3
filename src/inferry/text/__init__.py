"""The text engine: from a request to scheduled steps, and from logits to a reply."""
