"""Recommends a fleet for a workload, by simulating the candidates."""
