"""Load tests and benchmarks. Run each with `python -m loadtests.NAME`."""
