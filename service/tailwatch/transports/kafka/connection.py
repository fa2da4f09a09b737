"""What every Kafka client needs in order to be let in."""

from typing import Any

from tailwatch.options import KafkaOptions
from tailwatch.transports.tls import client_context

CLIENT_ID = "tailwatch"
# A broker answers in milliseconds, and a fetch of new messages waits half a second at most.
REQUEST_TIMEOUT_MS = 15_000


def connection_settings(options: KafkaOptions) -> dict[str, Any]:
    """Keyword arguments for aiokafka's clients and connections. They hold the password, so never log them."""
    settings: dict[str, Any] = {"client_id": CLIENT_ID, "request_timeout_ms": REQUEST_TIMEOUT_MS}
    protocol = "PLAINTEXT"
    if options.tls or options.tls_ca or options.tls_cert:
        protocol = "SSL"
        settings["ssl_context"] = client_context("kafka", options.tls_ca, options.tls_cert, options.tls_key)
    if options.username:
        protocol = f"SASL_{protocol}"
        settings |= {
            "sasl_mechanism": options.sasl_mechanism,
            "sasl_plain_username": options.username,
            "sasl_plain_password": _password(options),
        }
    return settings | {"security_protocol": protocol}


def _password(options: KafkaOptions) -> str:
    if options.password_file:
        return options.password_file.read_text(encoding="utf-8-sig").strip("\r\n")
    return options.password.get_secret_value() if options.password else ""
