"""Encoder tasks: from inputs to items, through one batching engine, to outputs."""
