"""The mechanisms that reply formats are described with. Each reads, enforces and spells."""
