"""From files to rows to prompts."""
