"""Publish, audit and pull packs on the Hugging Face Hub."""
