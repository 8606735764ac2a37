"""npupack: turn one exact LLM download into an NPU pack for Snapdragon phones."""

__version__ = "0.1.0"
