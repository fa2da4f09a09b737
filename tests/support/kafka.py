"""Real Apache Kafka, as one KRaft node on loopback. Import `kafka` into a conftest to get the fixture."""

import asyncio
import fcntl
import hashlib
import os
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.errors import KafkaError

from tests.support.programs import find_program, free_port, running, unavailable, wait_for

POM = Path(__file__).with_name("kafka-pom.xml")
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
JAVA_OPTIONS = ("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
USER, PASSWORD = "reader", "only-for-this-test"


def kafka_jars():
    """Fetched once for each version of the pom."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tailwatch"
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            partial = jars.with_suffix(".partial")
            command = [find_program("mvn"), "-q", "-B", "-f", POM, COPY_JARS, f"-DoutputDirectory={partial}"]
            fetched = subprocess.run(command, capture_output=True, text=True, check=False)
            if fetched.returncode:
                unavailable(f"Maven could not fetch Kafka: {fetched.stdout[-1000:]}")
            partial.rename(jars)
    return jars


class Broker:
    """Every method blocks. The SSL listener wants `cert` and `key` from its clients too."""

    def __init__(self, folder):
        self.folder = folder
        self._java = [find_program("java"), *JAVA_OPTIONS, "-cp", f"{kafka_jars()}/*"]
        self._ports = {}
        while len(set(self._ports.values())) <= len(PROTOCOLS):
            self._ports = {name: free_port() for name in (*PROTOCOLS, "CONTROLLER")}
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in self._ports.items()}
        self.servers = self.addresses["PLAINTEXT"]
        self.cert, self.key = self_signed(folder)
        self._config = folder / "server.properties"
        self._config.write_text("".join(f"{key}={value}\n" for key, value in self._properties().items()))
        self._process = ExitStack()
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
        format_log = ["kafka.tools.StorageTool", "format", "-t", "tailwatch-test-cluster", "-c", self._config, *users]
        formatted = subprocess.run([*self._java, *format_log], capture_output=True, text=True, check=False)
        assert formatted.returncode == 0, formatted.stdout + formatted.stderr

    def start(self):
        command = [*self._java, "kafka.Kafka", self._config]
        self._process.enter_context(running(command, self.folder / "kafka.log", self._ports["PLAINTEXT"]))
        wait_for(self._answers)

    def stop(self):
        self._process.close()

    def topics(self):
        return self._admin(lambda admin: admin.list_topics())

    def create_topic(self, name=None, partitions=1):
        name = name or f"test-{uuid.uuid4().hex[:8]}"
        self._admin(lambda admin: admin.create_topics([NewTopic(name, partitions, 1)]))
        wait_for(lambda: self._partition_count(name) == partitions)
        return name

    def delete_topic(self, name):
        self._admin(lambda admin: admin.delete_topics([name]))
        wait_for(lambda: name not in self.topics())

    def grow_topic(self, name, partitions):
        self._admin(lambda admin: admin.create_partitions({name: NewPartitions(partitions)}))
        wait_for(lambda: self._partition_count(name) == partitions)

    def expire(self, topic, before, partition=0):
        """Moves the log's start, exactly as retention does."""
        self._admin(lambda admin: admin.delete_records({TopicPartition(topic, partition): RecordsToDelete(before)}))

    def produce(self, topic, values, *, headers=None, partition=None, timestamp_ms=None, **producer_options):
        pairs = [(name, text.encode()) for name, text in (headers or {}).items()]

        async def send():
            async with AIOKafkaProducer(bootstrap_servers=self.servers, linger_ms=5, **producer_options) as producer:
                # A key keeps the producer from refusing a message without a value.
                sent = [
                    await producer.send(topic, value, None if value else b"key", partition, timestamp_ms, pairs)
                    for value in values
                ]
                await asyncio.gather(*sent)

        asyncio.run(send())

    def _admin(self, action):
        async def act():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
            try:
                await admin.start()
                return await action(admin)
            finally:
                await admin.close()

        return asyncio.run(act())

    def _answers(self):
        with suppress(KafkaError):
            return self._admin(lambda admin: admin.describe_cluster())["brokers"]

    def _partition_count(self, name):
        topics = self._admin(lambda admin: admin.describe_topics())
        return sum(len(topic["partitions"]) for topic in topics if topic["topic"] == name)

    def _properties(self):
        keystore = self.folder / "keystore.pem"
        keystore.write_text(self.key.read_text() + self.cert.read_text())
        modules = "org.apache.kafka.common.security"
        logins = {
            "plain": f'{modules}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";',
            "scram-sha-256": f"{modules}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{modules}.scram.ScramLoginModule required;",
        }
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *(f"{p}:{p}" for p in PROTOCOLS)]),
            "log.dirs": self.folder / "log",
            "log.cleaner.dedupe.buffer.size": 2**21,
            "log.index.size.max.bytes": 2**18,
            "num.network.threads": 1,
            "num.io.threads": 2,
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.cert,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(logins).upper(),
            **{
                f"listener.name.{listener}.{mechanism}.sasl.jaas.config": login
                for listener in ("sasl_plaintext", "sasl_ssl")
                for mechanism, login in logins.items()
            },
        }


def self_signed(folder):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl"), *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, capture_output=True, check=True)
    return cert, key


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    broker = Broker(tmp_path_factory.mktemp("kafka"))
    try:
        broker.start()
        yield broker
    finally:
        broker.stop()
