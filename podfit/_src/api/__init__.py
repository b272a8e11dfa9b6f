"""What the commands do: start a worker, watch its dump, keep the result cache."""
