# From the repository root: docker build -f deploy/Dockerfile -t trainer-watcher .
FROM python:3.15-slim

WORKDIR /src
COPY pyproject.toml README.md ./
COPY watcher watcher
RUN pip install --no-cache-dir .

# Numeric, so that any user ID can replace it and Kubernetes can verify `runAsNonRoot`.
USER 65532:65532
WORKDIR /
ENV TRAINER_WATCHER_LISTEN=0.0.0.0:10722
ENV TRAINER_WATCHER_STATE_DIR=/tmp/trainer-watcher
EXPOSE 10722
ENTRYPOINT ["trainer-watcher"]
CMD ["serve", "/runs"]
