"""Run a graph of jobs in worker processes, with a cache in front. It knows nothing of models."""
