"""Input formats: bytes in, records and rejects out."""
