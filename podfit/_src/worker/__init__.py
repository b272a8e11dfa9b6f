"""The child process, which builds, traces and compiles a program."""
