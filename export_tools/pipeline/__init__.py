"""The steps of an export, which `export_tools.export` runs in order."""
