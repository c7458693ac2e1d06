"""The demo: emulated fleets behind real gateways, a load, and faults on command."""
