"""Conditions of the service that pass without the sender's help."""


class OverloadedError(Exception):
    """Nothing was stored; the same input should be sent again later. HTTP senders get 503."""


class ArchiveError(OverloadedError):
    """The archive cannot be reached now. The message holds no credential."""
