"""Writing a policy at fixed weights for other engines: as a plain model, or as PEFT or GGUF adapters."""
