"""Hardware that we do not have, by name."""
