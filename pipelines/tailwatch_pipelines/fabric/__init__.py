"""The fabric: counter rates, cabling, identity and port events."""
