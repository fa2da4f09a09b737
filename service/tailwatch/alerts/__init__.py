"""Alerts: raised from results, silenced by people, delivered from a durable outbox."""
