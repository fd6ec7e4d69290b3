"""The command line: a file for each command. Each imports what it needs only when it runs."""
