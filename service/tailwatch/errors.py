"""Conditions of the service that pass without the sender's help."""

# How long a sender that was pushed back is asked to wait.
RETRY_AFTER_SECONDS = 5


class OverloadedError(Exception):
    """Nothing was stored; the same input should be sent again later. HTTP senders get 503."""


class ArchiveError(OverloadedError):
    """The archive cannot be reached now. The message holds no credential."""
