"""Searches settings for the fastest step that fits. A model proposes, and the compiler decides."""
