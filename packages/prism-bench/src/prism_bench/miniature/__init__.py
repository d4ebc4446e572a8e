"""Generated miniatures of the three tasks, and the small transformer that is pretrained on them."""
