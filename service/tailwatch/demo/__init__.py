"""A simulated cluster, and the feed that plays it into the service."""
