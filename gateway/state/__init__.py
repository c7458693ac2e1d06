"""What replicas share, in memory or in Redis. No token ever waits for it."""
