import time
from pydoc_data.topics import topics

import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = "\n".join(topics[name] for name in sorted(topics))
HELLO = [{"role": "user", "content": "Hello there"}]
ENDLESS = {"max_tokens": 60000, "ignore_eos": True}


def eventually(condition, seconds=30):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tool(name, properties, **more):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}
