"""Loading Hugging Face models, and the forward passes that decoding and training share."""
