# Kafka, Tailwatch, Grafana, Alertmanager and a simulated cluster's feed.
#
#   docker compose up --build --detach
#   docker compose exec tailwatch cat /secrets/tailwatch/token    # for http://localhost:8480
#   docker compose exec tailwatch cat /secrets/grafana/password   # for admin on http://localhost:3000
#
# For real telemetry, leave the feed out: docker compose up --build --scale demo=0
#
# With workers, S3 and Ray in place of the single process, on http://localhost:8481:
#   docker compose --profile scale up --build --detach --scale tailwatch=0
name: tailwatch

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]

x-tailwatch: &tailwatch
  <<: *service
  build: .
  cap_drop: [ALL]

x-scale: &scale
  <<: *tailwatch
  profiles: [scale]
  build: {context: ., args: {EXTRAS: "[scale]"}}

x-archive: &archive
  TAILWATCH_ARCHIVE__URL: s3://telemetry/tailwatch
  TAILWATCH_ARCHIVE__ENDPOINT: http://s3:8333
  TAILWATCH_ARCHIVE__ACCESS_KEY: tailwatch
  TAILWATCH_ARCHIVE__SECRET_KEY_FILE: /secrets/s3/secret-key

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN_PATH: /secrets/ray/token
  RAY_USAGE_STATS_ENABLED: "0"
  # A head would still report that they are off.
  RAY_USAGE_STATS_REPORT_URL: ""

services:
  # Runs once, before the others, so that no password is written in this file.
  secrets:
    <<: *tailwatch
    restart: "no"
    user: "0"
    network_mode: none
    entrypoint: [sh, /make-secrets.sh]
    command: [/secrets]
    environment:
      TAILWATCH_TOKEN: ${TAILWATCH_TOKEN:-}
      TAILWATCH_READ_TOKEN: ${TAILWATCH_READ_TOKEN:-}
      GRAFANA_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-}
    volumes:
      - ./deploy/compose/make-secrets.sh:/make-secrets.sh:ro
      - tailwatch-secrets:/secrets/tailwatch
      - grafana-secrets:/secrets/grafana
      - s3-secrets:/secrets/s3
      - ray-secrets:/secrets/ray
    healthcheck: {disable: true}

  kafka:
    <<: *service
    image: apache/kafka:4.3.1
    ports: ["127.0.0.1:9092:9092"]
    # Any broker setting discards the image's defaults, so all that one node needs is here.
    environment:
      CLUSTER_ID: dGFpbHdhdGNoLWthZmthMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://:29093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_RETENTION_HOURS: 24
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      # Healthy means that the topic exists, so that nothing starts before it can be used.
      test: >-
        /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic telemetry
        --partitions 4
      interval: 20s
      timeout: 30s
      retries: 10

  tailwatch:
    <<: *tailwatch
    command: [serve, --host, 0.0.0.0, --data, /data, --kafka, "kafka:19092", --topic, telemetry]
    ports: ["127.0.0.1:8480:8480"]
    environment: &serving
      TAILWATCH_TOKEN_FILE: /secrets/tailwatch/token
      TAILWATCH_READ_TOKEN_FILE: /secrets/tailwatch/read-token
      TAILWATCH_PUBLIC_URL: http://localhost:8480
      TAILWATCH_ALERTS__ALERTMANAGERS: '["http://alertmanager:9093"]'
      TAILWATCH_ALERTS__GRAFANA_URL: http://localhost:3000
      TAILWATCH_GRAFANA__URL: http://grafana:3000
      TAILWATCH_GRAFANA__TAILWATCH_URL: http://tailwatch:8480
      TAILWATCH_GRAFANA__USER: admin
      TAILWATCH_GRAFANA__PASSWORD_FILE: /secrets/grafana/password
    volumes: ["tailwatch:/data", "tailwatch-secrets:/secrets/tailwatch:ro", "grafana-secrets:/secrets/grafana:ro"]
    stop_grace_period: 30s
    depends_on:
      secrets: {condition: service_completed_successfully}
      kafka: {condition: service_healthy}

  demo:
    <<: *tailwatch
    command: [demo, --kafka, "kafka:19092", --topic, telemetry, --data, /data]
    volumes: ["demo:/data"]
    # The image's check is the service's; the feed listens on nothing.
    healthcheck: {disable: true}
    depends_on:
      kafka: {condition: service_healthy}

  grafana:
    <<: *service
    image: grafana/grafana:13.2.3
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      # Downloaded at the first start. Without internet access, build it into the image.
      GF_PLUGINS_PREINSTALL_SYNC: yesoreyeram-infinity-datasource@4.1.9
    volumes: ["grafana:/var/lib/grafana", "grafana-secrets:/secrets/grafana:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.34.0
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/compose/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  s3:
    <<: *service
    profiles: [scale]
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway asks for a key, so the other parts stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false
      -master.volumePreallocate=false -master.volumeSizeLimitMB=1024 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0 -s3.config=/secrets/s3/identities.json
    volumes: ["s3:/data", "s3-secrets:/secrets/s3:ro"]
    healthcheck:
      # Healthy means that the bucket exists.
      test: >-
        bucket() { echo "s3.bucket.$$1" | weed shell -master=127.0.0.1:9333; };
        bucket list | grep -qw telemetry || { bucket "create -name telemetry"; false; }
      interval: 10s
      timeout: 30s
      retries: 10
    depends_on:
      secrets: {condition: service_completed_successfully}

  worker:
    <<: *scale
    command: [worker, --kafka, "kafka:19092", --topic, telemetry]
    deploy: {replicas: 2}
    environment: *archive
    volumes: ["s3-secrets:/secrets/s3:ro"]
    healthcheck: {disable: true}
    depends_on:
      kafka: {condition: service_healthy}
      s3: {condition: service_healthy}

  scaled:
    <<: *scale
    init: true
    shm_size: 1gb
    entrypoint: [sh, /with-ray.sh]
    command: [serve, --host, 0.0.0.0, --data, /data, --executor, ray]
    ports: ["127.0.0.1:8481:8480"]
    environment:
      <<: [*serving, *archive, *ray]
      TAILWATCH_PUBLIC_URL: http://localhost:8481
      TAILWATCH_GRAFANA__TAILWATCH_URL: http://scaled:8480
      TAILWATCH_RAY__ADDRESS: scaled:6379
      # The demo's frames are so small that none would be sent.
      TAILWATCH_RAY__MIN_ROWS: "1000"
    volumes:
      - ./deploy/compose/with-ray.sh:/with-ray.sh:ro
      - scaled:/data
      - tailwatch-secrets:/secrets/tailwatch:ro
      - grafana-secrets:/secrets/grafana:ro
      - s3-secrets:/secrets/s3:ro
      - ray-secrets:/secrets/ray:ro
    stop_grace_period: 30s
    depends_on:
      s3: {condition: service_healthy}

  ray:
    <<: *scale
    init: true
    shm_size: 1gb
    entrypoint: [ray]
    command: [start, --block, --address, "scaled:6379", --num-cpus, "2", --object-store-memory, "536870912"]
    environment: *ray
    volumes: ["ray-secrets:/secrets/ray:ro"]
    healthcheck: {disable: true}
    depends_on:
      scaled: {condition: service_healthy}

volumes:
  kafka:
  tailwatch:
  tailwatch-secrets:
  demo:
  grafana:
  grafana-secrets:
  alertmanager:
  s3:
  s3-secrets:
  scaled:
  ray-secrets:
