"""OpenAI's bodies to our requests, and our results to its replies. No HTTP here."""
