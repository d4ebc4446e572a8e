"""What every kind of training shares: the loop, its folder, its identity and its metrics."""
