"""The operating system: files, processes, memory, the host and concurrency."""
