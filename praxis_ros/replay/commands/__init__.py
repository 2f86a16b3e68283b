"""The `praxis replay` and `praxis compare` commands."""
