"""The one decoder: a scheduler, a cache, a runner and a sampler."""
