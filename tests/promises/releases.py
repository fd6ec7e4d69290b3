"""The recorded releases. Each has a folder that `record.py` wrote, and that nobody edits."""

from pathlib import Path

RECORDINGS = Path(__file__).with_name("recordings")
RELEASES = sorted(folder for folder in RECORDINGS.glob("*") if folder.is_dir())
