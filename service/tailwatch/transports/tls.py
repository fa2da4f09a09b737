"""TLS as a client."""

import ssl
from pathlib import Path

from tailwatch_pipelines.errors import InputError


def client_context(section: str, ca: Path | None, cert: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    """`section` is where the settings are, for messages."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(f"{section}.tls_ca: {ca} holds no PEM certificate ({error})") from None
    try:
        if cert:
            # Without a password of some kind, an encrypted key would wait for one at the terminal.
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InputError(f"{section}.tls_cert: needs a PEM certificate and its unencrypted key ({error})") from None
    return context
