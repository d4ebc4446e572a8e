"""From rollouts to new weights: losses, the gradient's routing, DDP and ZeRO."""
