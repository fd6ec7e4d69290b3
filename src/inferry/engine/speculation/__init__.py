"""Speculative decoding: proposers guess a reply's next tokens, and one step checks them all."""
