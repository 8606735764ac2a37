"""`python -m pipeline` is the `npupack` command."""

from pipeline.cli.main import main

main()
