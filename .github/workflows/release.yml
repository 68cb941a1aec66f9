# A tag such as v0.2.0 builds the wheels, the single-file programs and the source distribution, tests them on both
# processors, and publishes them. Started by hand, it does all but publish. docs/contributing.md has the steps.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    # The linters' releases are Debian 12's.
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git make python3
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  build:
    runs-on: ubuntu-24.04
    container: debian:12
    strategy:
      matrix:
        arch: [x86_64, aarch64]
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git make python3
      - uses: actions/checkout@v4
      - name: Check that the tag is the project's version
        if: github.ref_type == 'tag'
        run: grep -F "project(tensorferry VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: make wheel ARCHS=${{ matrix.arch }} RELEASE=1
      - if: matrix.arch == 'x86_64'
        run: make sdist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  test:
    needs: build
    strategy:
      matrix:
        arch: [x86_64, aarch64]
        python: ["3.11", "3.12", "3.14"]
        include:
          - { arch: x86_64, runner: ubuntu-22.04 }
          - { arch: aarch64, runner: ubuntu-22.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist
      - name: Run the main job with the wheel and with the single file
        run: |
          python -m pip install numpy ml_dtypes
          python -m pip install --no-index --only-binary tensorferry --find-links dist tensorferry
          chmod +x dist/tensorferry-*-linux-*
          model=$PWD/$(scripts/download-model.sh)
          jobs=$PWD/tests/installed
          (cd "$(mktemp -d)" && python "$jobs/job.py" "$model" && "$jobs/job.sh" "$model" tensorferry)
          (cd "$(mktemp -d)" && "$jobs/job.sh" "$model" "$GITHUB_WORKSPACE"/dist/tensorferry-*-linux-*)
          tensorferry inspect hf://HuggingFaceTB/SmolLM2-135M-Instruct

  publish:
    if: github.event_name == 'push'
    needs: [ci, test]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      id-token: write # PyPI trusts the workflow, so there is no token to keep.
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: x86_64
          path: dist
      - uses: actions/download-artifact@v4
        with:
          name: aarch64
          path: dist
      - run: mkdir packages && cp dist/*.whl dist/*.tar.gz packages
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: packages
      - name: Make the release on GitHub
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          (cd dist && sha256sum -- * > ../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/* SHA256SUMS
