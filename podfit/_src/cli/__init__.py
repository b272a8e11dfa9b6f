"""The command line: words in, no decisions."""
