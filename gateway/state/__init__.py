"""Every live request's slack, kept in memory or in Redis. No token ever waits for it."""
