"""OpenAI's batch files: a request a row in, and a record a row out."""
