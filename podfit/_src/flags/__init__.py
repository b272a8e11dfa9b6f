"""The options that each installed compiler has, and a user's options held against them. Imports no compiler."""
