"""The records that all layers share: requests, events, results, errors and limits."""
