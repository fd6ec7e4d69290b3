"""GGUF files, read as if they were checkpoints in Hugging Face's layout."""
