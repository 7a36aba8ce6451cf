"""Tensorwell beside its peers: `python -m benchmarks --help`.

A suite (`suites/`) lists cases. In a case, each contestant is a system (`systems/`) doing a
workload (`workloads/`) in a process of its own. `runner` gives them turns, `results` judges the
samples, and `report/` prints and publishes them.
"""
