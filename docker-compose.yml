# The gateway, Redis, Jaeger and four emulated backends. No model runs; for real vLLM on GPUs:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# For Prometheus and Grafana, add --profile monitoring. For /dashboard, set TAICHI_ADMIN_KEY.
x-emulator: &emulator
  build: .
  command: [emulate, --host, 0.0.0.0, --port, "8000"]

services:
  gateway:
    build: .
    # Its port is published on loopback only. Set TAICHI_API_KEY before you change that.
    command: [serve, --config, /etc/taichi/compose.yaml, --no-auth]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      # Each is passed on only if it is set.
      TAICHI_ADMIN_KEY:
      TAICHI_API_KEY:
      TAICHI_METRICS_KEY:
    volumes: ["./config:/etc/taichi:ro", "batches:/var/lib/taichi"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [redis, jaeger]
    # Longer than timeouts.shutdown, so that streams can finish.
    stop_grace_period: 130s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      interval: 5s
      start_period: 1m

  redis:
    image: redis:7.4.2-alpine
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, volatile-lru]

  jaeger:
    image: jaegertracing/jaeger:2.11.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./config/monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/taichi/grafana/taichi.json
    volumes:
      - ./config/monitoring/grafana:/etc/taichi/grafana:ro
      - ./config/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/taichi.yml:ro
      - ./config/monitoring/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/taichi.yml:ro
    ports: ["127.0.0.1:3000:3000"]

  # An emulator's peers read its KV at its host name.
  backend-1: {<<: *emulator, hostname: backend-1}
  backend-2: {<<: *emulator, hostname: backend-2}
  backend-3: {<<: *emulator, hostname: backend-3}
  backend-4: {<<: *emulator, hostname: backend-4}

volumes:
  # The Batch API's prompts and answers. `docker compose down -v` removes them.
  batches:
