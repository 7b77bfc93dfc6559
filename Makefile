PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(wildcard native/*)

.PHONY: demo test bench clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(DATA)

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest $(ARGS)

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/speed.py $(ARGS)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/scale.py)

# Each target has its own venv, holding the dependency group of the same name.
.venv-%/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet "pip>=25.1"
	.venv-$*/bin/python -m pip install --quiet --group $* --editable .
	touch $@

clean:
	rm -rf .venv-* build
