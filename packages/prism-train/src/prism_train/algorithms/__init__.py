"""Where the methods differ: which mixture samples each prompt, and how rewards become advantages."""
