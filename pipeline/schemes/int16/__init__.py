"""The `int16` scheme: the weights of `fp16`, with 16-bit integer activations and 8-bit K and V."""
