# compose.yaml's `replicas` profile: three replicas behind nginx, on 127.0.0.1:8088 (or
# $REPLICAS_PORT). From the repository's root:
#
#   SERVERS=tambour docker compose -f docker/compose.yaml --profile replicas up --build balancer
#
# docker/rolling-restart restarts them in turn under load.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp, "/usr/local/bin/loadtest-servers/files:mode=1777"]

x-replica: &replica
  <<: *confined
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [RUST_IMAGE, GO_IMAGE, DEBIAN_IMAGE, SERVERS, PROFILE]
  networks: [replicas]
  # Longer than the server's shutdown timeout.
  stop_grace_period: 35s

services:
  replica: *replica
  balancer:
    <<: *confined
    build: { context: balancer, args: [DEBIAN_IMAGE] }
    networks: [replicas]
    ports: ["127.0.0.1:${REPLICAS_PORT:-8088}:8080"]

networks:
  replicas:
