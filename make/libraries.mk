.PHONY: test-models test-typing bench-batching

# These libraries are large, so `make test` does without them.
test-models: $(VENV)/.models
	$(BIN)/pytest tests/examples/test_models.py

test-typing: $(VENV)/.typing
	$(BIN)/pytest tests/binding tests/stubs -k "jax or pyright"

bench-batching: $(VENV)/.models
	@$(BIN)/python -m benchmarks.batching $(ARGS)

$(VENV)/.models $(VENV)/.typing: $(VENV)/.%: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[torch]" --group $*
	touch $@
