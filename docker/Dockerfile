# From the repository's root:  docker build -f docker/Dockerfile -t packcall .

# Any image whose python3 is 3.10 or later and has the venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# Any of onnx, native, torch, otel and s3, with commas between. http is always there, and serves once PACKCALL_HTTP is set.
ARG EXTRAS=""
# pip reads these, for a mirror or an offline build.
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
WORKDIR /src
COPY pyproject.toml README.md ./
COPY client/packcall client/packcall
COPY server/packcall_server server/packcall_server
RUN python3 -m venv /opt/packcall \
    && /opt/packcall/bin/pip install --no-cache-dir ".[http${EXTRAS:+,$EXTRAS}]" "dumb-init==1.2.5.post1"

FROM ${BASE}
LABEL org.opencontainers.image.title="packcall" \
      org.opencontainers.image.version="0.1.0" \
      org.opencontainers.image.description="Serves Python functions and compiled kernels over gRPC. library information : runtime=packcall"
COPY --from=build /opt/packcall /opt/packcall
# Some libraries, torch among them, look up the user's name. /tmp is the one place that users make writable.
RUN echo "packcall:x:10001:10001::/tmp:/usr/sbin/nologin" >> /etc/passwd \
    && echo "packcall:x:10001:" >> /etc/group
ENV PATH=/opt/packcall/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    PYTHONDONTWRITEBYTECODE=1 \
    PACKCALL_LISTEN=0.0.0.0:50051 \
    PACKCALL_DIRECT_LISTEN=:50053 \
    PACKCALL_HEALTH_LISTEN=127.0.0.1:50052
WORKDIR /app
# A number, so that Kubernetes can see that it is not root.
USER 10001:10001
EXPOSE 50051 50053
# The health port is plaintext, so this works with TLS and client certificates too.
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD ["sh", "-c", "exec packcall health --server \"127.0.0.1:${PACKCALL_HEALTH_LISTEN##*:}\""]
# The first process must reap the orphans of the programs that functions run. It passes signals on to the server.
ENTRYPOINT ["dumb-init", "--single-child", "--", "packcall"]
CMD ["serve", "app.py"]
