"""The compilers: devices for a target, and compiling for them."""
