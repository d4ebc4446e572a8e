"""The subcommands of `prism-train`. Each checks its flags first, and imports torch only then."""
