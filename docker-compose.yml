# The gateway, Redis, Jaeger and four emulated backends. No model runs; for real vLLM on GPUs:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
x-emulator: &emulator
  build: .
  command: [emulate, --host, 0.0.0.0, --port, "8000"]

services:
  gateway:
    build: .
    command: [serve, --config, /etc/taichi/compose.yaml]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      TAICHI_ADMIN_KEY: ${TAICHI_ADMIN_KEY:-}
      TAICHI_API_KEY: ${TAICHI_API_KEY:-}
    volumes: ["./config:/etc/taichi:ro"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [redis, jaeger]
    # Longer than timeouts.shutdown, so that streams can finish.
    stop_grace_period: 130s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      interval: 5s

  redis:
    image: redis:7.4.2-alpine
    command: [redis-server, --save, "", --appendonly, "no"]

  jaeger:
    image: jaegertracing/jaeger:2.11.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]

  # An emulator's peers read its KV at its host name.
  backend-1: {<<: *emulator, hostname: backend-1}
  backend-2: {<<: *emulator, hostname: backend-2}
  backend-3: {<<: *emulator, hostname: backend-3}
  backend-4: {<<: *emulator, hostname: backend-4}
