LANGUAGES := build/languages
BUF := $(LANGUAGES)/venv/bin/buf
RELEASED_PROTOS := protos/released.binpb

.PHONY: test-languages lint-protos release-protos

# The programs that these tests also need are listed in .ci/steps/languages. A test skips if its own is missing.
test-languages: $(VENV)/.test
	PATH="$$PATH:$(abspath $(LANGUAGES)/tools/bin)" $(BIN)/pytest tests/languages

lint-protos: $(BUF)
	$(BUF) lint
	$(BUF) breaking --against $(RELEASED_PROTOS)

# Run at a release: later changes to the protos must stay compatible with this image.
release-protos: $(BUF)
	$(BUF) build --path protos/packcall --exclude-source-info --output $(RELEASED_PROTOS)

$(BUF):
	$(PYTHON) -m venv $(LANGUAGES)/venv
	$(@D)/pip install --quiet --only-binary :all: buf-bin
