# Both targets need only Python 3.10+ and make. What they install stays in .venv and .tox.
PYTHON ?= python3
TOX_VENV := .venv/tox
DEMO_VENV := .venv/demo

# The path of that version of Python, or else of $(PYTHON). A pyenv shim can be on PATH and still
# refuse to start, so ask the interpreter itself.
find_python = $(shell PYENV_VERSION=$(1) python$(1) -c 'import sys; print(sys.executable)' \
	2>/dev/null || $(PYTHON) -c 'import sys; print(sys.executable)')
OLDEST_PYTHON ?= $(call find_python,3.10)
NEWEST_PYTHON ?= $(call find_python,3.15)
TOX = OLDEST_PYTHON="$(OLDEST_PYTHON)" NEWEST_PYTHON="$(NEWEST_PYTHON)" $(TOX_VENV)/bin/tox

.PHONY: help environments test demo clean

help:
	@echo "make demo   take examples/basic through two shards and a merge, twice, and write a report"
	@echo "make test   lint, then test on the newest and the oldest Python and pytest, and with torch"
	@echo "make clean  remove the environments of both"

# The environments are built side by side. The tests then have every core to themselves.
environments: $(TOX_VENV)/installed
	$(TOX) run-parallel --parallel all --parallel-no-spinner --notest

test: environments
	$(TOX) run --skip-pkg-install

demo: $(DEMO_VENV)/installed
	@PATH="$(CURDIR)/$(DEMO_VENV)/bin:$$PATH" sh examples/basic/demo.sh "$(CURDIR)/build/demo.html"

clean:
	rm -rf $(TOX_VENV) $(DEMO_VENV) .tox

# With tox-uv, tox builds the environments with uv, which is several times faster than pip.
$(TOX_VENV)/installed: Makefile
	$(PYTHON) -m venv --clear $(TOX_VENV)
	$(TOX_VENV)/bin/python -m pip install --quiet --no-compile 'tox>=4.21' tox-uv
	touch $@

$(DEMO_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/python -m pip install --quiet --editable .
	touch $@
