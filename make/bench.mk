BENCH := build/bench

.PHONY: bench bench-targets

# Options go in ARGS: make bench ARGS="--only echo-64m packcall-tcp pytorch"
bench: $(BENCH)/.ready
	@$(BENCH)/bin/python -m benchmarks $(ARGS)

# Only what has a target. The first row shapes a link of its own, so it needs root.
bench-targets: $(BENCH)/.ready
	@$(BENCH)/bin/python -m benchmarks.named --only link --rounds 1 && echo
	@$(BENCH)/bin/python -m benchmarks --targets

$(BENCH)/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet "pip>=25.1"
	$(BENCH)/bin/pip install --quiet --editable ".[http]" --requirement benchmarks/requirements.txt
	touch $@
