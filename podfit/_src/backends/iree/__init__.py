"""IREE as a back end: from JAX's StableHLO, through `iree-compile`, to IREE's runtime."""
