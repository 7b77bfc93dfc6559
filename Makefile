PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(wildcard cmake/* native/*.* native/*/*.*)
PACKAGED := README.md LICENSE $(wildcard licenses/*) $(shell find src -name '*.py' -o -name '*.pyi')
EXTRAS_test := [tables,delta,images,bands,audio,video,compression,hdf5,tokens,remote]
EXTRAS_all := $(EXTRAS_test:]=,cluster])
EXTRAS_bench := [tables,images,audio,video,compression,tokens,remote]
EXTRAS_bench-images := [images]
EXTRAS_torchvision := [images,tables]
CORE := collate datasets epochs executors faults frozen memory mix native order pack ranks split \
	state stream_columns stream_state streams tokenize
OLDEST := tests/formats tests/io tests/native tests/test_dependencies.py tests/test_frozen.py \
	tests/datasets/test_columns.py tests/datasets/test_pack.py tests/execute/test_ray.py \
	tests/text/test_exact.py tests/text/test_tokenize.py
# The test files that use neither PyTorch nor JAX, and are not heavy as a whole.
NO_FRAMEWORK = $(shell grep -LE '(import |from |framework=.)(torch|jax)|"torch"|iterable_kinds|^pytestmark.*heavy' \
	tests/test_*.py tests/*/test_*.py | grep -v image_examples)
PARALLEL := -n 3 --dist worksteal
# Each interpreter has its own build tools and object files, which are kept between builds.
BUILD := build/$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('SOABI'))")
# Ninja cannot share the job slots of this make, and would say so.
TOOLS := MAKEFLAGS= PATH="$(CURDIR)/$(BUILD)/tools/bin:$$PATH"
# Packages are compiled as they are first imported, which is far less than all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs wheel test test-all lint test-core test-newest test-oldest test-torchvision \
	test-install test-arm64 sanitize soak gpu bench bench-images bench-jobs bench-page clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(DATA)

docs: .venv-docs/installed
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" mkdocs build --strict

# A manylinux wheel in dist/, which holds a copy of this machine's libjpeg-turbo.
wheel: $(BUILD)/wheel/built
	mkdir -p dist
	cp $(BUILD)/wheel/*.whl dist

# With -j the compiler works while pip does. ARGS may name any test, so it needs every framework.
test:
	$(MAKE) -j 3 .venv-test/$(if $(ARGS),heavy,installed)
	$(MAKE) lint
	.venv-test/bin/pytest $(or $(ARGS),$(PARALLEL) -m "not heavy")

test-all: test
	$(MAKE) -j 3 .venv-test/heavy $(BUILD)/sanitized/built test-install FROM=wheel
	$(MAKE) sanitize
	.venv-test/bin/pytest $(PARALLEL) -m heavy

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# What needs no framework, for another interpreter: make test-core PYTHON=python3.13
# WHEEL=dist/<name>.whl tests that wheel instead of a new build.
test-core:
	rm -rf .venv-core
	$(call new_venv,.venv-core)
	.venv-core/bin/python -m pip install --quiet --no-compile --group core pandas \
		"$(or $(WHEEL),.)[tables,images,tokens]"
	.venv-core/bin/pytest $(PARALLEL) $(wildcard $(CORE:%=tests/test_%.py) $(CORE:%=tests/*/test_%.py))

# The newest version of each dependency, on a new interpreter: make test-newest PYTHON=python3.14
test-newest: $(BUILD)/editable/built
	rm -rf .venv-newest
	$(call new_venv,.venv-newest)
	.venv-newest/bin/python -m pip install --quiet --no-compile --group newest \
		"$$(echo $(BUILD)/editable/*.whl)$(EXTRAS_test)"
	.venv-newest/bin/pytest $(or $(ARGS),$(PARALLEL) -m "not heavy" $(NO_FRAMEWORK))

# The lowest version of each dependency that pyproject.toml allows.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest $(or $(ARGS),$(PARALLEL) $(OLDEST))

# torchvision needs another build of PyTorch, of several GB.
test-torchvision: .venv-torchvision/installed
	.venv-torchvision/bin/pytest $(ARGS) tests/vision/against_torchvision.py

# FROM is any of wheel, sdist, git and the path of a wheel.
FROM ?= wheel sdist git
test-install: $(BUILD)/tools/installed $(if $(filter wheel,$(FROM)),$(BUILD)/wheel/built)
	$(BUILD)/tools/bin/python tests/installed.py $(patsubst wheel,$(BUILD)/wheel/*.whl,$(FROM))

# On Debian, with g++-aarch64-linux-gnu and qemu-user installed.
test-arm64: $(BUILD)/tools/installed
	$(TOOLS) tests/arm64.sh $(ARGS)

# CPython leaks by design.
sanitize: .venv-test/installed $(BUILD)/sanitized/built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		.venv-test/bin/python tests/sanitized.py $(BUILD)/sanitized

soak: .venv-test/installed
	.venv-test/bin/python tests/soak.py $(ARGS)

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
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/streams.py)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/language.py)
	$(if $(ARGS),,.venv-bench/bin/python benchmarks/media.py)

bench-images: .venv-bench-images/installed
	.venv-bench-images/bin/python benchmarks/speed.py $(or $(ARGS),jpeg jpeg-float deit dino cifar segmentation)

bench-jobs: .venv-bench/installed .venv-bench-images/installed
	.venv-bench-images/bin/python benchmarks/speed.py deit dino segmentation
	.venv-bench/bin/python benchmarks/storage.py shards
	.venv-bench/bin/python benchmarks/language.py
	.venv-bench/bin/python benchmarks/media.py

bench-page: .venv-bench/installed
	.venv-bench/bin/python benchmarks/report.py

new_venv = $(PYTHON) -m venv $(1) && $(1)/bin/python -m pip install --quiet "pip>=25.1"

# Each target has its own venv, holding the dependency group of the same name.
.venv-%/installed: $(SOURCES) build/modules
	$(call new_venv,.venv-$*)
	.venv-$*/bin/python -m pip install --quiet --no-compile --group $* --editable ".$(EXTRAS_$*)"
	touch $@

.venv-oldest/installed: $(SOURCES) build/modules tests/oldest.py
	$(call new_venv,.venv-oldest)
	.venv-oldest/bin/python tests/oldest.py > .venv-oldest/lowest.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --group oldest \
		--requirement .venv-oldest/lowest.txt --editable ".$(EXTRAS_all)"
	touch $@

# The tests' packages take minutes to install, so the extension is built apart, and added last.
.venv-test/packages: pyproject.toml
	$(call new_venv,.venv-test)
	.venv-test/bin/python -m pip install --quiet --no-compile --group test \
		--editable ".$(EXTRAS_test)" -C wheel.cmake=false -C wheel.platlib=true
	touch $@

.venv-test/installed: .venv-test/packages $(BUILD)/editable/built
	.venv-test/bin/python -m pip install --quiet --no-deps --force-reinstall $(BUILD)/editable/*.whl
	touch $@

# The heavy frameworks join the same venv, once the rest is installed.
.venv-test/heavy: .venv-test/installed
	.venv-test/bin/python -m pip install --quiet --no-compile --group heavy \
		"$$(echo $(BUILD)/editable/*.whl)$(EXTRAS_all)"
	touch $@

$(BUILD)/tools/installed: pyproject.toml
	$(call new_venv,$(@D))
	$(@D)/bin/python -m pip install --quiet --no-compile --group build
	touch $@

# An editable install maps each module to its file, so it is made again when this list changes.
build/modules: FORCE
	@mkdir -p build
	@find src -name '*.py' | sort > $@.now
	@cmp -s $@.now $@ || cp $@.now $@

FORCE:

$(BUILD)/editable/built: $(BUILD)/tools/installed $(SOURCES) build/modules
	rm -rf $(@D)
	$(TOOLS) python -c "from scikit_build_core.build import build_editable as build; \
		build('$(@D)', {'build-dir': '$(BUILD)/objects', 'cmake.define.FEEDLINE_JPEG': 'ON'})"
	touch $@

# It takes the object files of the editable build, so nothing is compiled again.
$(BUILD)/wheel/built: $(BUILD)/editable/built $(PACKAGED)
	rm -rf $(@D)
	$(TOOLS) python -m build --quiet --wheel --no-isolation --outdir $(@D)/plain \
		-C build-dir=$(BUILD)/objects -C cmake.define.FEEDLINE_JPEG=REQUIRED
	$(TOOLS) auditwheel repair --wheel-dir $(@D) $(@D)/plain/*.whl
	touch $@

$(BUILD)/sanitized/built: $(BUILD)/tools/installed $(SOURCES) $(PACKAGED)
	$(TOOLS) python -m pip install --quiet --no-deps --no-build-isolation --upgrade --target $(@D) \
		-C build-dir=$(BUILD)/sanitized-objects -C cmake.define.FEEDLINE_SANITIZE=ON .
	touch $@

clean:
	rm -rf .venv-* build dist
