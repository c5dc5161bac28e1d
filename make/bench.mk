BENCH := build/bench

.PHONY: bench

# Options go in ARGS: make bench ARGS=--targets, or ARGS="--only echo-64m packcall-tcp pytorch"
bench: $(BENCH)/.ready
	@$(BENCH)/bin/python -m benchmarks $(ARGS)

$(BENCH)/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet "pip>=25.1"
	$(BENCH)/bin/pip install --quiet --editable ".[http]" --requirement benchmarks/requirements.txt
	touch $@
