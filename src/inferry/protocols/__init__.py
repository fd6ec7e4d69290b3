"""The HTTP APIs that Inferry speaks, each in a package of its own. `base.py` is their contract."""
