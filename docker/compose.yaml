# Two replicas behind nginx on 127.0.0.1:50051, and Prometheus on 127.0.0.1:9090. See docs/deployment.md.
name: packcall

x-replica: &replica
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ${EXTRAS:-}
  environment:
    PACKCALL_TOKEN: ${PACKCALL_TOKEN:?set it to a long random secret, such as the output of openssl rand -hex 32}
    PACKCALL_METRICS: 0.0.0.0:9464
  volumes:
    - ${APP_DIR:-./example}:/app:ro
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Without a limit, each replica would size its buffers for the whole machine.
  mem_limit: ${REPLICA_MEMORY:-2g}
  # Longer than the server's --grace.
  stop_grace_period: 40s
  restart: unless-stopped

services:
  replica-1: *replica
  replica-2: *replica

  nginx:
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:50051:50051"]
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    # nginx looks the replicas' addresses up once, so it restarts when Compose replaces one.
    depends_on:
      replica-1: {condition: service_healthy, restart: true}
      replica-2: {condition: service_healthy, restart: true}
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
    restart: unless-stopped
