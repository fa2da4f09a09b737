"""Kafka as a destination."""

import asyncio
import logging
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError, TopicAuthorizationFailedError
from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from tailwatch.options import KafkaOptions
from tailwatch.transports.kafka.catalog import BrokerError, Catalog
from tailwatch.transports.kafka.connection import connection_settings
from tailwatch.transports.shipping.destinations import OutageError, RefusedError, printable
from tailwatch.transports.shipping.tail import MAX_PIECE_BYTES
from tailwatch_pipelines.errors import InputError

STOP_SECONDS = 5


class KafkaDestination:
    """Writes to the first of the topics."""

    def __init__(self, options: KafkaOptions, names: Mapping[str, str]) -> None:
        self._options = options
        self._headers = [(name, value.encode(errors="replace")) for name, value in names.items()]
        self._runner = asyncio.Runner()
        self._producer: Any = None
        # Every failure comes back as an exception, and is said once.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    def send(self, data: bytes, path: Path, line_offset: int) -> list[str]:
        topic = self._options.topics[0]
        try:
            self._runner.run(self._send(topic, data, [*self._headers, ("path", printable(path).encode())]))
        except MessageSizeTooLargeError:
            raise RefusedError(f"{len(data):,} bytes are too many for the topic's max.message.bytes") from None
        except TopicAuthorizationFailedError:
            raise InputError(f"this user may not write to the topic {topic}") from None
        except (BrokerError, KafkaError, OSError) as error:
            self._runner.run(self._stop())
            raise OutageError(f"cannot write to the topic {topic}: {str(error) or 'timed out'}") from None
        return []

    def close(self) -> None:
        self._runner.run(self._stop())
        self._runner.close()

    async def _send(self, topic: str, data: bytes, headers: list[tuple[str, bytes]]) -> None:
        if self._producer is None:
            # The producer would not say why it cannot connect.
            catalog = Catalog(self._options)
            await catalog.describe()
            catalog.close()
            self._producer = AIOKafkaProducer(
                bootstrap_servers=self._options.servers,
                acks="all",
                compression_type="zstd",
                max_request_size=2 * MAX_PIECE_BYTES,
                **connection_settings(self._options),
            )
            await self._producer.start()
        await self._producer.send_and_wait(topic, data, headers=headers)

    async def _stop(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            stopping = asyncio.ensure_future(producer.stop())
            await asyncio.wait([stopping], timeout=STOP_SECONDS)
            if stopping.cancel() or stopping.cancelled() or stopping.exception():
                await producer.client.close()


class _KafkaSection(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TAILWATCH_", env_nested_delimiter="__", env_ignore_empty=True)

    kafka: KafkaOptions = KafkaOptions()


def kafka_options(config: Path | None, servers: str, topic: str | None) -> KafkaOptions:
    """The `[kafka]` section alone, as the service would read it: the whole of its settings would load the analyses."""
    try:
        saved = tomllib.loads(config.read_text(encoding="utf-8-sig")).get("kafka", {}) if config else {}
        flags = {"servers": servers} | ({"topics": [topic]} if topic else {})
        return KafkaOptions(**{**saved, **EnvSettingsSource(_KafkaSection)().get("kafka", {}), **flags})
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, ('kafka', *fault['loc'])))}: {fault['msg']}" for fault in error.errors())
        raise InputError("; ".join(faults).replace("Value error, ", "")) from None
    except (SettingsError, ValueError, TypeError) as error:
        raise InputError(f"in {config or 'the environment'}: {error}") from None
