"""The command line: verbs and their wording. Each imports its work only when it runs."""
