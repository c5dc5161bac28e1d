"""`packcall serve --reload`: the same command in a child process, started again when its files change."""
