# Every target sets up what it needs. TURNLOG_POSTGRES picks the server: 18, or a bin directory.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --dist worksteal
MINUTES ?= 10

.PHONY: demo quick test sweep fuzz real lint bench

demo: $(VENV)/.has-core
	$(VENV)/bin/turnlog demo

# One case of each test that is not slow, in the areas closest to the SQL.
quick: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest --quick $(PYTEST_ARGS) $(addprefix tests/,log context views admin shim)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest --sample-sweeps $(PYTEST_ARGS)

# Every case of the long tests, of which `test` runs only a sample.
sweep: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -m sweep $(PYTEST_ARGS)

# The seeded tests, with one new seed after another until one fails or MINUTES have passed.
fuzz: $(VENV)/.has-test
	@end=$$(($$(date +%s) + 60 * $(MINUTES))); while :; do \
		TURNLOG_SEED=$$($(VENV)/bin/python -c 'import secrets; print(secrets.randbits(32))') \
			$(VENV)/bin/python -m pytest -m seeded -q -x $(PYTEST_ARGS) || exit; \
		[ $$(date +%s) -lt $$end ] || break; \
	done

# A real model on a local server. The first run downloads both, and caches them.
real: $(VENV)/.has-real
	TURNLOG_REAL=1 $(VENV)/bin/python -m pytest tests/real

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)-bench/.has-bench
	$(VENV)-bench/bin/python -m tests.bench $(BENCH_ARGS)

# $(call install,environment,requirement)
install = test -x $(1)/bin/pip || $(PYTHON) -m venv $(1) \
	&& $(1)/bin/python -m pip install --quiet --disable-pip-version-check --editable '$(2)'

$(VENV)/.has-core: pyproject.toml
	$(call install,$(VENV),.)
	@touch $@

$(VENV)/.has-%: pyproject.toml
	$(call install,$(VENV),.[$*])
	@touch $@

# The stores that the benchmark compares pin libraries of their own, so they live apart.
$(VENV)-bench/.has-bench: pyproject.toml
	$(call install,$(VENV)-bench,.[bench])
	@touch $@
