PAGE := server/packcall_server/_http/page
PAGE_TOOLS := build/page/node_modules

.PHONY: test-page lint-page

# It also needs `chromium` on the PATH, and curl.
test-page: $(VENV)/.test
	$(BIN)/pip install --quiet --group page
	REQUIRE_PROGRAMS=1 $(BIN)/pytest tests/web/test_page.py

lint-page: $(PAGE_TOOLS)
	NODE_PATH=$(PAGE_TOOLS) $(PAGE_TOOLS)/.bin/eslint --config tests/web/eslint.config.cjs $(PAGE)
	$(PAGE_TOOLS)/.bin/prettier --print-width 120 --check $(PAGE)/*.js

$(PAGE_TOOLS):
	npm install --silent --no-package-lock --prefix $(@D) eslint@10.17.0 @eslint/js@10.0.1 globals@16 prettier@3.10.3
