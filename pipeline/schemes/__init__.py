"""How the NPU holds its numbers. A scheme takes a graph, and gives its tensors types and encodings."""
