"""Times tensorferry against its peers on generated models. Run `make bench BENCH_ARGS=--help`."""
