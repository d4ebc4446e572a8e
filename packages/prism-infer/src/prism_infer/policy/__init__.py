"""The saved thing: a policy's config, weights and files. Nothing here decodes."""
