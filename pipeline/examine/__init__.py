"""Commands on a pack that already exists: check it thoroughly, inspect it, write its manifest."""
