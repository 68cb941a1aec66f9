# docs/contributing.md describes the targets.
PREFIX ?= /usr/local
DIST ?= dist
ARCHS ?= $(sort $(shell uname -m) aarch64)
ARM_FILTER ?= -$(slow_unit_tests)
PYTEST_ARGS ?=
BENCH_ARGS ?=
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?=
UNITY ?= OFF

# The packages of environment.yml come before the system's, if `make packages` has installed them.
export PATH := $(CURDIR)/.venv-build/bin:$(PATH)
export CMAKE_PREFIX_PATH := $(CURDIR)/.venv-build$(addprefix :,$(CMAKE_PREFIX_PATH))
# Without this, ccache passes over whatever uses a precompiled header.
export CCACHE_SLOPPINESS = pch_defines,time_macros
configure := cmake -S . -G Ninja --log-level=WARNING -DCMAKE_UNITY_BUILD=$(UNITY)
ccache = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
# The demo and the tests may have different Pythons, and CMake would keep the headers of the first.
with_python = -U '*Python*' -DTENSORFERRY_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(1)/bin/python
pytest := .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=4
# A few tests take minutes, so small shards are what keeps every core busy.
unit_tests = seq 0 31 | GTEST_TOTAL_SHARDS=32 xargs -P $$(nproc) -I {} env GTEST_SHARD_INDEX={} \
  $(1)/unit_tests --gtest_brief=1
cxx_files = $(shell find include src tests -name '*.h' -o -name '*.cc')

.PHONY: all demo install wheel sdist unit test test-full test-arm test-build sanitize fuzz lint format reference \
        docs bench clean packages oracles overlays servers sanitizers linters
.NOTPARALLEL:

all:
	$(configure) -B build $(ccache)
	cmake --build build --target tensorferry_cli

demo: packages
	@scripts/install-venv.sh .venv-demo requirements/demo.txt "$$(command -v python3)"
	$(configure) -B build $(ccache) $(call with_python,.venv-demo)
	cmake --build build --target tensorferry_cli _core
	scripts/demo.sh

install: all
	cmake --install build --prefix $(PREFIX)

wheel:
	set -e; for arch in $(ARCHS); do scripts/wheel/build.sh $$arch $(DIST); done

sdist:
	@scripts/install-venv.sh .venv-wheel requirements/wheel.txt
	.venv-wheel/bin/python -m build --sdist --no-isolation --outdir $(DIST)

# These cut a job at every call, or run many histories, and take most of the unit tests' time.
slow_unit_tests := Tiers/PowerCut.*:Outputs/Resume.*:Stores/Histories.*
# `make test` leaves these cases of them to `make test-full`.
full_unit_tests := Outputs/Resume.*/Planes:Outputs/Resume.*/Files:Outputs/Resume.*/OneFile

unit: packages
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON
	cmake --build build --target unit_tests
	$(call unit_tests,env GTEST_FILTER='-$(slow_unit_tests)' build)

test: test-build
	$(call unit_tests,env GTEST_FILTER='-$(full_unit_tests)' build)
	$(pytest) -m 'not full' $(PYTEST_ARGS)

test-full: test-build overlays sanitize wheel test-arm
	$(call unit_tests,env TENSORFERRY_HISTORIES=10000 build)
	$(pytest) $(PYTEST_ARGS)

test-arm:
	scripts/wheel/test-arm.sh $(DIST) '$(ARM_FILTER)'

test-build: packages oracles servers
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON $(call with_python,.venv)
	cmake --build build

comma := ,
sanitized = $(configure) -B build-$(1) $(ccache) -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=Sanitized \
  -DCMAKE_CXX_FLAGS='-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=$(2) -fno-sanitize-recover=all' \
  -DTENSORFERRY_TESTS=ON
# The tests and the fuzzer share this build, which is slow to make.
asan = $(call sanitized,asan,fuzzer-no-link$(comma)address$(comma)undefined) -DTENSORFERRY_FUZZ=ON

# The sanitizers' runtimes cannot start under the wide address randomisation of recent kernels.
sanitize: packages sanitizers
	$(asan)
	cmake --build build-asan --target unit_tests
	$(call unit_tests,setarch --addr-no-randomize build-asan)
	$(call sanitized,tsan,thread)
	cmake --build build-tsan --target unit_tests
	$(call unit_tests,setarch --addr-no-randomize build-tsan)

fuzz: packages sanitizers
	$(asan)
	cmake --build build-asan --target fuzz
	scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

lint: packages linters docs
	.venv-lint/bin/ruff check
	.venv-lint/bin/ruff format --check
	.venv-lint/bin/mypy
	.venv-actionlint/bin/actionlint
	clang-format --dry-run --Werror $(cxx_files)
	$(configure) -B build-lint -DCMAKE_UNITY_BUILD=ON -DTENSORFERRY_TESTS=ON -DTENSORFERRY_FUZZ=ON $(call with_python,.venv-lint)
	run-clang-tidy -p build-lint -j $$(nproc) -quiet '^(?!.*nanobind)'

format: linters
	.venv-lint/bin/ruff format
	clang-format -i $(cxx_files)

reference: all linters
	.venv-lint/bin/python -m scripts.reference

docs:
	@scripts/install-venv.sh .venv-docs requirements/docs.txt
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build

bench: packages oracles servers
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON $(call with_python,.venv)
	cmake --build build --target tensorferry_cli _core simulate_pod
	.venv/bin/python -m benchmarks $(BENCH_ARGS)

clean:
	rm -rf build build-asan build-lint build-tsan build-wheel dist

packages:
	@scripts/install-packages.sh

oracles:
	@scripts/install-venv.sh .venv requirements/oracles.txt

overlays: oracles
	@scripts/install-overlay.sh older-maxtext > /dev/null
	@scripts/install-overlay.sh tunix-jax > /dev/null

servers:
	@scripts/install-servers.sh

sanitizers:
	@scripts/install-apt.sh clang libclang-rt-dev

linters:
	@scripts/install-apt.sh clang-format clang-tidy
	@scripts/install-conda.sh .venv-actionlint actionlint=1.7
	@scripts/install-venv.sh .venv-lint requirements/lint.txt
