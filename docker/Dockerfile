# One image holds the load test and every server. Run by itself, it serves Tambour's routes:
#
#   docker build -f docker/Dockerfile --build-arg SERVERS=tambour -t tambour .
#   docker run --rm --cpus 2 -p 127.0.0.1:8080:8080 tambour
#
# Where no registry is reachable, docker/local-images makes the three base images.
# Compose 1 passes an unset argument as an empty one, so the defaults stand where each is used.
ARG RUST_IMAGE
ARG GO_IMAGE
ARG DEBIAN_IMAGE

FROM ${DEBIAN_IMAGE:-debian:bookworm-slim} AS databases
RUN apt-get update \
 && mkdir -p /etc/postgresql-common \
 && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postgresql redis-server \
 && rm -rf /var/lib/apt/lists/* \
 && ln -s /usr/lib/postgresql/*/bin/initdb /usr/lib/postgresql/*/bin/postgres /usr/local/bin/
USER nobody

FROM ${GO_IMAGE:-golang:1-bookworm} AS go

FROM ${RUST_IMAGE:-rust:1.100-slim-bookworm} AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends golang-github-gomodule-redigo-dev golang-github-lib-pq-dev
COPY --from=go /usr/local/go /usr/local/go
WORKDIR /src
COPY . .
ARG SERVERS
ARG PROFILE
RUN PATH=$PATH:/usr/local/go/bin \
    cargo run --profile "${PROFILE:-release}" -p tambour-loadtest -- --build-only --servers "${SERVERS:-all}" \
 && mkdir /built \
 && mv target/*/tambour-loadtest target/*/loadtest-servers /built \
 && rm -rf target loadtest/peers/target

FROM ${DEBIAN_IMAGE:-debian:bookworm-slim} AS runtime
RUN apt-get update \
 && apt-get install -y --no-install-recommends wrk \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /built /usr/local/bin
USER nobody
ENV ADDRESS=0.0.0.0:8080
EXPOSE 8080
HEALTHCHECK --interval=5s CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/${ADDRESS##*:} && printf 'GET /plaintext HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q Hello <&3"]
CMD ["/usr/local/bin/loadtest-servers/tambour"]
