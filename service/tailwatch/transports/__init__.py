"""Kafka, scraping and shipping: the ways in that Tailwatch drives itself."""
