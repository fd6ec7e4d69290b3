"""OpenAI's Responses API, with nothing stored: another spelling of a chat."""
