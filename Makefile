PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOC := build/protoc
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint generate check-generated reference

demo: $(VENV)/.runtime
	$(BIN)/packcall demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not slow"

# The robots need the cores to themselves, so .ci/steps/robots runs them.
test-slow: $(VENV)/.test
	$(BIN)/pytest -n 2 -m slow --ignore tests/languages --ignore tests/deployment --ignore tests/examples/test_robot_fleet.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

generate: $(PROTOC)/.ready
	$(PROTOC)/bin/python scripts/generate.py

check-generated: $(PROTOC)/.ready
	$(PROTOC)/bin/python scripts/generate.py --check
	$(PYTHON) scripts/reference.py --check

reference:
	$(PYTHON) scripts/reference.py

include $(wildcard make/*.mk)

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable ".[http,mcp,onnx,native,otel,s3]" --group test --group lint --group examples
	touch $@

# This generator's output runs on protobuf 5.27 and everything after; a newer one's does not.
$(PROTOC)/.ready:
	$(PYTHON) -m venv $(PROTOC)
	$(PROTOC)/bin/pip install --quiet grpcio-tools==1.66.2
	touch $@
