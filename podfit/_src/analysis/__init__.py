"""Compiler output to memory figures and findings. Pure: no JAX and no processes."""
