"""The saved executable: its file and its manifest. Imports no JAX, and unpickles nothing."""
