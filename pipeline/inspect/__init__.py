"""`npupack inspect`: what a context binary or a pack really holds, whoever built it."""
