"""Reading and writing files safely: atomic writes, hashes, JSON documents and paths."""
