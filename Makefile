PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*.*)
EXTRAS_test := [tables,delta,images,bands,audio,video,compression,hdf5,cluster,remote]
EXTRAS_bench := [tables,images,audio,video,compression,remote]
EXTRAS_bench-images := [images]
EXTRAS_torchvision := [images,tables]
CORE := collate datasets epochs executors faults frozen memory mix native order pack ranks split \
	state stream_columns stream_state streams
OLDEST := tests/formats tests/io tests/native tests/test_dependencies.py tests/test_frozen.py \
	tests/datasets/test_columns.py tests/datasets/test_pack.py tests/execute/test_ray.py
# Packages are compiled as they are first imported, which is far less than all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-oldest test-torchvision test-install sanitize gpu bench bench-images bench-page clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(DATA)

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest $(or $(ARGS),-n 3 --dist worksteal)
	$(if $(ARGS),,$(MAKE) -j 2 sanitize test-install FROM=wheel)

# What needs no extra and no framework, for another interpreter: make test-core PYTHON=python3.13
test-core:
	rm -rf .venv-core
	$(MAKE) .venv-core/installed
	.venv-core/bin/pytest -n 3 --dist worksteal $(wildcard $(CORE:%=tests/test_%.py) $(CORE:%=tests/*/test_%.py))

# The lowest version of each dependency that pyproject.toml allows.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest $(or $(ARGS),-n 3 --dist worksteal $(OLDEST))

# torchvision needs another build of PyTorch, of several GB.
test-torchvision: .venv-torchvision/installed
	.venv-torchvision/bin/pytest $(ARGS) tests/vision/against_torchvision.py

test-install: .venv-test/installed
	.venv-test/bin/python tests/installed.py $(FROM)

# A second build of the kernels, in a folder that comes first on the path. CPython leaks by design.
sanitize: .venv-test/installed
	.venv-test/bin/python -m pip install --quiet --no-deps --upgrade --target build/sanitized \
		-C cmake.define.FEEDLINE_SANITIZE=ON .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 .venv-test/bin/python tests/sanitized.py

# In the active environment, with no package index. It needs a CUDA build of PyTorch, timm, pytest,
# pytest-timeout, Hypothesis, and the package's own build and run requirements.
gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
		--target build/gpu .
	PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON) -m pytest tests/deliver/test_gpu.py
	PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON) benchmarks/device.py

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/speed.py $(ARGS)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/scale.py)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/parallel.py)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/storage.py)

bench-images: .venv-bench-images/installed
	.venv-bench-images/bin/python benchmarks/speed.py $(or $(ARGS),jpeg jpeg-float deit dino cifar segmentation)

bench-page: .venv-bench/installed
	.venv-bench/bin/python benchmarks/report.py

# Each target has its own venv, holding the dependency group of the same name.
.venv-%/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet "pip>=25.1"
	.venv-$*/bin/python -m pip install --quiet --no-compile --group $* --editable ".$(EXTRAS_$*)"
	touch $@

.venv-oldest/installed: $(SOURCES) tests/oldest.py
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet "pip>=25.1"
	.venv-oldest/bin/python tests/oldest.py > .venv-oldest/lowest.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --group oldest \
		--requirement .venv-oldest/lowest.txt --editable ".$(EXTRAS_test)"
	touch $@

clean:
	rm -rf .venv-* build
