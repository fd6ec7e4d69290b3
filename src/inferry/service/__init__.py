"""Worker processes, and the supervisor that gives them jobs, memory and cores."""
