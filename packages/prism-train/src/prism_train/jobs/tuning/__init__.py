"""Choosing the weights of a trained policy."""
