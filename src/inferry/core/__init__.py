"""Requests, events, results, errors and limits: the words that every layer shares."""
