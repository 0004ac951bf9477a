# NATS, a coordinator and its standby, two dispatchers, the console and two demo agents.
#
#   deploy/make-secrets
#   docker compose up --wait                            one NATS server
#   COMPOSE_PROFILES=cluster docker compose up --wait   three, with three copies of each stream
name: routebook

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 2m # the first start downloads the sentence model
  start_interval: 2s

# NATS reads a variable as configuration, so each value carries its own quotes.
x-nats-environment: &nats-environment
  SERVICE_PASSWORD: '"${SERVICE_PASSWORD:?run deploy/make-secrets}"'
  OPERATOR_PASSWORD: '"${OPERATOR_PASSWORD:?run deploy/make-secrets}"'
  PRODUCER_PASSWORD: '"${PRODUCER_PASSWORD:?run deploy/make-secrets}"'
  PRODUCER_URGENT_PASSWORD: '"${PRODUCER_URGENT_PASSWORD:?run deploy/make-secrets}"'
  READER_PASSWORD: '"${READER_PASSWORD:?run deploy/make-secrets}"'
  AUDITOR_PASSWORD: '"${AUDITOR_PASSWORD:?run deploy/make-secrets}"'
  PEER_PASSWORD: '"${PEER_PASSWORD:?run deploy/make-secrets}"'
  PEER_1: '"nats://peer:${PEER_PASSWORD}@nats:6222"'
  PEER_2: '"nats://peer:${PEER_PASSWORD}@nats-2:6222"'
  PEER_3: '"nats://peer:${PEER_PASSWORD}@nats-3:6222"'

x-nats: &nats
  image: nats:2.15.1-alpine
  command: [nats-server, --config, "/etc/routebook/${COMPOSE_PROFILES:-single}.conf"]
  restart: unless-stopped
  depends_on:
    access: {condition: service_completed_successfully}
  healthcheck:
    <<: *health
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

x-service-environment: &service-environment
  NATS_URL: nats://nats:4222${COMPOSE_PROFILES:+,nats://nats-2:4222,nats://nats-3:4222}
  NATS_USER: service
  NATS_PASSWORD: ${SERVICE_PASSWORD}

x-service: &service
  build: .
  restart: unless-stopped
  stop_grace_period: 1m # a dispatcher waits for the calls that it cannot hand back
  environment: *service-environment
  depends_on:
    nats: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, routebook, status]

x-coordinator: &coordinator
  <<: *service
  command:
    [routebook, up, --only, coordinator, --keys, /keys,
     -c, "/etc/routebook/${COMPOSE_PROFILES:-single}.toml"]
  environment:
    <<: *service-environment
    ANTHROPIC_API_KEY: # passed on if set, for a tiebreaker
    OPENAI_API_KEY:
  volumes: [./deploy:/etc/routebook:ro, keys:/keys, models:/models]

services:
  # Turns the users and roles into NATS's configuration, and exits.
  access:
    build: .
    command: [sh, -c, 'routebook access "/etc/routebook/access.toml" > "/etc/access/access.conf"']
    volumes: [./deploy:/etc/routebook:ro, access:/etc/access]

  nats:
    <<: *nats
    environment: {<<: *nats-environment, SERVER_NAME: nats-1-sync-always}
    volumes: [./deploy:/etc/routebook:ro, access:/etc/access:ro, nats-1:/data]
    ports: ["127.0.0.1:4222:4222"]

  nats-2:
    <<: *nats
    profiles: [cluster]
    environment: {<<: *nats-environment, SERVER_NAME: nats-2-sync-always}
    volumes: [./deploy:/etc/routebook:ro, access:/etc/access:ro, nats-2:/data]

  nats-3:
    <<: *nats
    profiles: [cluster]
    environment: {<<: *nats-environment, SERVER_NAME: nats-3-sync-always}
    volumes: [./deploy:/etc/routebook:ro, access:/etc/access:ro, nats-3:/data]

  # These two are alike: whichever comes first leads.
  coordinator: *coordinator
  standby: *coordinator

  dispatcher:
    <<: *service
    command: [routebook, up, --only, dispatcher, --stop-timeout, 50s]
    deploy: {replicas: 2}

  console:
    <<: *service
    command: [routebook, up, --only, http, --http, "0.0.0.0:8080",
              --access, /etc/routebook/access.toml]
    environment:
      <<: *service-environment
      ROUTEBOOK_HTTP_TOKEN: ${ROUTEBOOK_HTTP_TOKEN:?run deploy/make-secrets}
      OPERATOR_PASSWORD: ${OPERATOR_PASSWORD}
      PRODUCER_PASSWORD: ${PRODUCER_PASSWORD}
      PRODUCER_URGENT_PASSWORD: ${PRODUCER_URGENT_PASSWORD}
      READER_PASSWORD: ${READER_PASSWORD}
      AUDITOR_PASSWORD: ${AUDITOR_PASSWORD}
    volumes: [./deploy:/etc/routebook:ro, models:/models]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8080/healthz').raise_for_status()"]

  connectivity:
    build: .
    restart: unless-stopped
    command: [python, -m, routebook.services.demo, --only, connectivity, --host=0.0.0.0, --port=9001]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:9001/.well-known/agent-card.json').raise_for_status()"]

  performance:
    build: .
    restart: unless-stopped
    command: [python, -m, routebook.services.demo, --only, performance, --host=0.0.0.0, --port=9002]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:9002/.well-known/agent-card.json').raise_for_status()"]

volumes:
  access:
  nats-1:
  nats-2:
  nats-3:
  keys: # back this up: without it no coordinator can lead this log
  models:
