"""The HTTP APIs of other vendors that Inferry speaks, each in a package of its own."""
