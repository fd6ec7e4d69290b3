"""Batch rows and OCR pages on a Ray cluster. Ray is imported only when there is work for it."""
