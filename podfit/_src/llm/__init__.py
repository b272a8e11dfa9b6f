"""The built-in language model and its train step."""
