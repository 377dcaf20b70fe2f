PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
UV := $(BIN)/uv
READY := .venv/.installed

.PHONY: demo test lint docs constraints

demo: $(READY)
	$(BIN)/meta-harness demo

test: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python docs/generate.py

# Keeps the present pins where it can. To move them: make constraints UPGRADE=--upgrade
constraints: | $(UV)
	$(UV) pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 $(UPGRADE) \
		--extra dev pyproject.toml --output-file constraints.txt

$(READY): pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --compile-bytecode --python $(BIN)/python -c constraints.txt -e ".[dev]"
	touch $@

# Debian's Python comes without ensurepip. There, pip's wheel is fetched with apt, which needs no root.
APT := apt-get -qq -o Dir::State::Lists="$$PWD" -o Dir::Cache="$$PWD" -o APT::Sandbox::User="$$(id -un)"
GET_UV := install --quiet --disable-pip-version-check -c constraints.txt uv

$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv --without-pip .venv
	@if $(BIN)/python -m ensurepip >/dev/null 2>&1; then \
		$(BIN)/python -m pip $(GET_UV); \
	elif $(PYTHON) -m pip --python $(BIN)/python --version >/dev/null 2>&1; then \
		$(PYTHON) -m pip --python $(BIN)/python $(GET_UV); \
	elif mkdir -p .venv/apt/partial && (cd .venv/apt && $(APT) update && $(APT) download python3-pip-whl \
			&& dpkg-deb -x python3-pip-whl*.deb .); then \
		$(BIN)/python $$(echo .venv/apt/usr/share/python-wheels/pip-*.whl)/pip $(GET_UV) && rm -r .venv/apt; \
	else \
		echo "$(PYTHON) has no pip, and apt could not fetch one. Install pip, then run make again." >&2; exit 1; \
	fi
