"""OpenAI's Responses API: another spelling of a chat, whose turns the server may store."""
