"""OCR: PDFs and images in; blocks, Markdown and JSON out."""
