"""Describes the installed Inferry's public surface, and compares two such descriptions.

A surface maps each thing that a caller can name to the traits that a caller can rely on:

    "inferry.Session.text quant": ["keyword", "default None"]

A key's last word is the thing, and the words before it are its owner. A later surface may have
more keys and more traits. The trait "required" runs the other way, since it is a demand on the
caller: it may go, and it may not appear under an owner that was there before.
"""

import json

REQUIRED = "required"


def add(surface, key, *traits):
    known = surface.setdefault(key, [])
    for trait in traits:
        if trait not in known:
            known.append(trait)


def broken_promises(released, current):
    """A sentence for each difference that could break a caller of the release."""
    broken = []
    for key, traits in released.items():
        if key not in current:
            broken.append(f"{key} is gone")
            continue
        for trait in traits:
            if trait != REQUIRED and trait not in current[key]:
                broken.append(f"{key} had the trait {trait!r}, and now has {current[key]}")
    for key, traits in current.items():
        owner = key.rpartition(" ")[0]
        if REQUIRED in traits and owner in released and REQUIRED not in released.get(key, []):
            broken.append(f"{key} is now required")
    return broken


def write_surface(path, surface):
    """As JSON with a line for each key, so that two releases can be compared with diff."""
    lines = [f"{json.dumps(key)}: {json.dumps(surface[key])}" for key in sorted(surface)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def read_surface(path):
    return json.loads(path.read_text("utf-8"))
