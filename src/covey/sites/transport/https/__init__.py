"""Sites dial the coordinator, and stay connected."""
