"""The soak test: `make soak`, or `python -m tests.soak --help`."""
