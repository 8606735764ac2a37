"""Who does what: each layout cuts a CPU model into parts, and writes the driver that calls them."""
