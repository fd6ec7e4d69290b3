"""A PDF's own text: extracting it, judging it, laying it out, and checking a model against it."""
