FUZZ := build/fuzz
FUZZ_SECONDS ?= 60
SOAK_SECONDS ?= 600
SOAK_CALLS ?= 10000

.PHONY: fuzz soak soak-keys

# The corpus stays between runs. A failing input is saved beside it; to replay one, pass its path in place of the corpus.
fuzz: $(FUZZ)/venv/.ready
	mkdir -p $(FUZZ)/corpus
	$(FUZZ)/venv/bin/python -m tests.fuzz $(FUZZ)/corpus -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=$(FUZZ)/

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak --seconds $(SOAK_SECONDS)

soak-keys: $(VENV)/.test
	$(BIN)/python -m tests.soak.keys --calls $(SOAK_CALLS)

$(FUZZ)/venv/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . atheris
	touch $@
