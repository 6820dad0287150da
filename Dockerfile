FROM python:3.13-slim

COPY pyproject.toml README.md pytest_queuety_async.py /src/
COPY queuety_async /src/queuety_async
RUN pip install --no-cache-dir /src && useradd --uid 10001 worker

WORKDIR /app
COPY --chown=worker examples/jobs.py ./
USER worker
ENV PYTHONUNBUFFERED=1
CMD ["queuety-async", "worker"]
