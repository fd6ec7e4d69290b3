"""The engine of text-to-image jobs. It touches no tensor."""
