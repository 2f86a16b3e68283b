"""Small helpers that any other part of `export_tools` may import."""
