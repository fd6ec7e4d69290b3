"""Ollama's API, as its Python package, Open WebUI and editors use it."""
