"""Which topics exist, with their partitions and ids.

aiokafka's own metadata cannot say: it has no topic ids, which alone tell a re-created topic from the old one,
and asking it about a mistyped topic creates that topic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

from tailwatch.options import KafkaOptions
from tailwatch.transports.kafka.connection import connection_settings

DOES_NOT_EXIST = "does not exist yet"
_NO_ID = "0" * 32
_TEXT, _NODES = CompactString("utf-8"), CompactArray(Int32)


class BrokerError(Exception):
    """The cluster cannot be read for now. The message says why."""


@dataclass(frozen=True)
class Topic:
    # None from brokers before Kafka 2.8.
    id: str | None
    partitions: tuple[int, ...]


class Catalog:
    def __init__(self, options: KafkaOptions) -> None:
        self._options = options
        self._connection: Any = None
        self._brokers: list[tuple[str, int]] = []
        # Why each topic that the last answer left out is not there.
        self.absent: dict[str, str] = {}

    async def describe(self) -> dict[str, Topic]:
        """The configured topics that can be read. Raises BrokerError when no broker answers."""
        answer = await self._ask_any_broker()
        self._brokers = [(host, port) for _, host, port, _ in answer.brokers]
        topics, absent = {}, {}
        for fields in answer.to_object()["topics"]:
            if code := fields["error_code"]:
                absent[fields["topic"]] = _why_absent(code)
                continue
            topic_id = fields.get("topic_id", _NO_ID)
            numbers = tuple(sorted(partition["partition"] for partition in fields["partitions"]))
            topics[fields["topic"]] = Topic(None if topic_id == _NO_ID else topic_id, numbers)
        self.absent = absent
        return topics

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    async def _ask_any_broker(self) -> Any:
        request = _Describe(self._options.topics)
        if self._connection:
            try:
                return await self._connection.send(request)
            except (KafkaError, OSError):
                self.close()
        settings, failures = connection_settings(self._options), []
        given = [(host, port) for host, port, _ in collect_hosts(self._options.servers, randomize=False)]
        for host, port in dict.fromkeys([*given, *self._brokers]):
            try:
                self._connection = await create_conn(host, port, **settings)
                return await self._connection.send(request)
            except (KafkaError, OSError) as error:
                self.close()
                failures.append(f"{host}:{port} ({str(error) or 'timed out'})")
        raise BrokerError(
            f"no broker answers as {settings['security_protocol']}: {', '.join(failures[:3])}; "
            "check kafka.servers and the TLS and SASL settings"
        )


def _why_absent(error_code: int) -> str:
    reasons = {UnknownTopicOrPartitionError: DOES_NOT_EXIST, TopicAuthorizationFailedError: "may not be read"}
    return reasons.get(for_code(error_code), f"is not available ({for_code(error_code).__name__})")


class _Uuid:
    @staticmethod
    def encode(value: str) -> bytes:
        return bytes.fromhex(value)

    @staticmethod
    def decode(data: BytesIO) -> str:
        return data.read(16).hex()


def _array(**fields: object) -> Any:
    return CompactArray(*fields.items(), tagged_fields=())


class _MetadataResponse10(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _array(node_id=Int32, host=_TEXT, port=Int32, rack=_TEXT)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            _array(
                error_code=Int16,
                topic=_TEXT,
                topic_id=_Uuid,
                is_internal=Boolean,
                partitions=_array(
                    error_code=Int16,
                    partition=Int32,
                    leader=Int32,
                    leader_epoch=Int32,
                    replicas=_NODES,
                    isr=_NODES,
                    offline_replicas=_NODES,
                ),
                authorized_operations=Int32,
            ),
        ),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequest10(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataResponse10
    SCHEMA = Schema(
        ("topics", _array(topic_id=_Uuid, name=_TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class _Describe(Request[_MetadataRequest10]):  # type: ignore[misc]
    """Version 10 of the Metadata request, the first with topic ids, or else the newest that aiokafka has."""

    API_KEY = 3

    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = list(topics)

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class([(_NO_ID, name) for name in self._topics], False, False, False)

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        try:
            return super().prepare(versions)
        except NotImplementedError:
            return MetadataRequest(self._topics, allow_auto_topic_creation=False).prepare(versions)
