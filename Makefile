# docs/contributing.md describes the targets.
PREFIX ?= /usr/local
PYTEST_ARGS ?=
BENCH_ARGS ?=

configure := cmake -S . -G Ninja --log-level=WARNING
ccache = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
pytest := .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=4
cxx_files = $(shell find include src tests -name '*.h' -o -name '*.cc')

.PHONY: all demo install test test-full test-build sanitize lint format bench clean \
        build-packages test-packages oracles linters
.NOTPARALLEL:

all:
	$(configure) -B build $(ccache)
	cmake --build build --target tensorferry_cli

demo: build-packages all
	scripts/demo.sh

install: all
	cmake --install build --prefix $(PREFIX)

test: test-build oracles
	build/unit_tests --gtest_brief=1
	$(pytest) -m 'not full' $(PYTEST_ARGS)

test-full: test-build oracles sanitize
	build/unit_tests --gtest_brief=1
	$(pytest) $(PYTEST_ARGS)

test-build: test-packages
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON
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
	$(configure) -B build $(ccache) -DTENSORFERRY_TESTS=ON
	find src tests/unit -name '*.cc' | xargs -n 1 -P $$(nproc) clang-tidy -p build --quiet

format: linters
	.venv-lint/bin/ruff format
	clang-format -i $(cxx_files)

bench: test-packages all oracles
	.venv/bin/python -m benchmarks $(BENCH_ARGS)

clean:
	rm -rf build build-asan build-tsan

build-packages:
	@scripts/install-packages.sh

test-packages:
	@scripts/install-packages.sh libgmock-dev libgtest-dev python3-venv time

oracles:
	@scripts/install-venv.sh .venv requirements/oracles.txt

linters:
	@scripts/install-packages.sh clang-format clang-tidy python3-venv
	@scripts/install-venv.sh .venv-lint requirements/lint.txt
