"""Decoding images, and preparing them for models."""
