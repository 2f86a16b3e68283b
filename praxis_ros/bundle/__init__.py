"""Bundles: the manifest, the files it lists, and the runners that execute its schedules."""
