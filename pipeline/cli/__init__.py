"""The command line: one thin module per command, importing its work only when it runs."""
