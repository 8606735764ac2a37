"""Plan, run and cache the jobs that make a pack."""
