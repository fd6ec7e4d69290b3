"""Generated pages with known text, and how well several readers read them."""
