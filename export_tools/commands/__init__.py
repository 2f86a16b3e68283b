"""Subcommands of `praxis` that need the export extra."""
