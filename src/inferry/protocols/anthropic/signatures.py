"""The signature of a thinking block, which clients need and send back.

Ours proves nothing, since a client may as well write any thinking that it likes. Its one use is to
carry thinking that the client asked not to be shown, so that the model still has it next turn.
"""

import base64

PREFIX = "inferry.1."  # The number is the format's version.


def signature_of(hidden_thinking: str = "") -> str:
    return PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Another server's signature holds nothing that we can read."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
