"""`make bench`: npupack beside the stock route. docs/performance.md has the method."""
