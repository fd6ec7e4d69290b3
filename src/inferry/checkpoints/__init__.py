"""Finding and reading checkpoints: their configuration, tensors and tokenizer."""
