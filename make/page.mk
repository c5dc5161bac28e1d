.PHONY: test-page

# It also needs `chromium` on the PATH, and curl.
test-page: $(VENV)/.test
	$(BIN)/pip install --quiet --group page
	REQUIRE_PROGRAMS=1 $(BIN)/pytest tests/web/test_page.py
