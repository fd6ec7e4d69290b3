"""Messages to tokens and back: chat templates, reply formats and grammars."""
