"""The values of the option `tool_format`. Each but `auto` names a reply format."""

TOOL_FORMATS = ("auto", "hermes", "llama3", "mistral")
