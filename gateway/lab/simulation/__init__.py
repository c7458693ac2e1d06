"""The shipped scheduler and the engine model, run together in virtual time."""
