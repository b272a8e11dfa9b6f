"""Finds Pallas kernels, traces their synchronisation, and checks every schedule of it."""
