# docs/contributing.md describes the targets.
PREFIX ?= /usr/local
DIST ?= dist
PYTEST_ARGS ?=
BENCH_ARGS ?=

configure := cmake -S . -G Ninja --log-level=WARNING
ccache = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
with_python = -DTENSORFERRY_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(1)/bin/python
pytest := .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=4
unit_tests := seq 0 3 | GTEST_TOTAL_SHARDS=4 xargs -P $$(nproc) -I {} env GTEST_SHARD_INDEX={} \
  build/unit_tests --gtest_brief=1
cxx_files = $(shell find include src tests -name '*.h' -o -name '*.cc')

.PHONY: all demo install wheel sdist test test-full test-build sanitize lint format bench clean \
        build-packages test-packages oracles servers linters packagers
.NOTPARALLEL:

all:
	$(configure) -B build $(ccache)
	cmake --build build --target tensorferry_cli

demo: build-packages
	@scripts/install-packages.sh python3-dev python3-venv
	@scripts/install-venv.sh .venv-demo requirements/demo.txt
	$(configure) -B build $(ccache) $(call with_python,.venv-demo)
	cmake --build build --target tensorferry_cli _core
	scripts/demo.sh

install: all
	cmake --install build --prefix $(PREFIX)

# auditwheel copies the system's libraries into the wheel, and tags it with the oldest glibc that it runs on.
wheel: packagers
	rm -rf build-wheel/dist
	.venv-wheel/bin/python -m build --wheel --no-isolation --outdir build-wheel/dist \
	  -Cbuild-dir=build-wheel $(addprefix -Ccmake.args=,$(ccache))
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --wheel-dir $(DIST) build-wheel/dist/*.whl

sdist: packagers
	.venv-wheel/bin/python -m build --sdist --no-isolation --outdir $(DIST)

test: test-build
	$(unit_tests)
	$(pytest) -m 'not full' $(PYTEST_ARGS)

test-full: test-build sanitize
	$(unit_tests)
	$(pytest) $(PYTEST_ARGS)

test-build: test-packages oracles servers
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON $(call with_python,.venv)
	cmake --build build

# $(1) names the build folder and $(2) the sanitizers. Their runtimes in GCC 12 and 13 cannot start under the
# wide address randomisation of recent kernels, which setarch turns off.
define run_sanitized
	$(configure) -B build-$(1) $(ccache) -DTENSORFERRY_TESTS=ON -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS='-O1 -fsanitize=$(2) -fno-sanitize-recover=all'
	cmake --build build-$(1) --target unit_tests
	setarch --addr-no-randomize build-$(1)/unit_tests --gtest_brief=1
endef
comma := ,

sanitize: test-packages
	$(call run_sanitized,asan,address$(comma)undefined)
	$(call run_sanitized,tsan,thread)

lint: test-packages linters
	.venv-lint/bin/ruff check
	.venv-lint/bin/ruff format --check
	.venv-lint/bin/mypy
	clang-format --dry-run --Werror $(cxx_files)
	$(configure) -B build-lint -DTENSORFERRY_TESTS=ON $(call with_python,.venv-lint)
	find src tests/unit -name '*.cc' | xargs -n 1 -P $$(nproc) clang-tidy -p build-lint --quiet

format: linters
	.venv-lint/bin/ruff format
	clang-format -i $(cxx_files)

bench: test-packages oracles servers
	$(configure) -B build $(ccache) $(call with_python,.venv)
	cmake --build build --target tensorferry_cli _core
	.venv/bin/python -m benchmarks $(BENCH_ARGS)

clean:
	rm -rf build build-asan build-lint build-tsan build-wheel dist

build-packages:
	@scripts/install-packages.sh

test-packages:
	@scripts/install-packages.sh libgmock-dev libgtest-dev python3-dev python3-venv time

oracles:
	@scripts/install-venv.sh .venv requirements/oracles.txt

servers:
	@scripts/install-servers.sh

linters:
	@scripts/install-packages.sh clang-format clang-tidy python3-venv
	@scripts/install-venv.sh .venv-lint requirements/lint.txt

packagers:
	@scripts/install-packages.sh python3-dev python3-venv
	@scripts/install-venv.sh .venv-wheel requirements/wheel.txt
