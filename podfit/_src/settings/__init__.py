"""Settings from files, variables and the command line, checked before anything compiles."""
