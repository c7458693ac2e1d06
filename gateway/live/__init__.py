"""Drives the scheduler in real time: the clock, the ticks, the fleet and the shared state."""
