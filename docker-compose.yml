# docker compose up --scale worker=3
# From the host: QUEUETY_DSN=postgresql://queuety:queuety@127.0.0.1:5432/queuety
# POSTGRES_PORT and POSTGRES_PASSWORD change those defaults. The password goes into a URL as it is.

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: queuety
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-queuety}
      POSTGRES_DB: queuety
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      # The image keeps its data in a folder named for the major version, under this one.
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the temporary server that sets up a new volume answers on the socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=queuety"]
      interval: 2s
      timeout: 3s
      retries: 5
      start_period: 30s
    restart: unless-stopped

  worker:
    build: .
    command: ["queuety-async", "worker"]
    environment:
      QUEUETY_DSN: postgresql://queuety:${POSTGRES_PASSWORD:-queuety}@postgres:5432/queuety
      QUEUETY_APP: jobs
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "queuety-async", "health"]
      interval: 15s
      timeout: 10s
      retries: 3
      start_period: 15s
    init: true
    # Longer than the worker's 25 s shutdown grace, which leaves it time to return unfinished jobs.
    stop_grace_period: 35s
    restart: unless-stopped

volumes:
  postgres:
