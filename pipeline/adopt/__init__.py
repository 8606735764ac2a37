"""`npupack manifest`: write the manifest of a pack that already exists."""
