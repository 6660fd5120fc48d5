# The whole load test, from the repository's root:
#
#   docker compose -f docker/compose.yaml up --build --exit-code-from loadtest
#
# It prints the table and leaves the report in docker/report/. In the environment, SERVERS chooses
# what is built and measured (tambour,axum), and FLAGS is passed to the load test (--quick).

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args: [RUST_IMAGE, GO_IMAGE, DEBIAN_IMAGE, SERVERS, PROFILE]

x-confined: &confined
  build: *build
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp, "/usr/local/bin/loadtest-servers/files:mode=1777"]
  # A health check would take CPU from the server that is being measured.
  healthcheck: { disable: true }

x-database: &database
  <<: *confined
  build: { <<: *build, target: databases }

services:
  loadtest:
    <<: *confined
    # Root only until it has become the owner of the report's directory.
    user: root
    cap_add: [SETUID, SETGID]
    volumes: ["./report:/report:z"]
    depends_on: [tambour, tambour-async, tambour-axum, axum-async, axum, actix, may, go, threads, tambour-resp, tokio-resp, floor, redis, postgres]
    command:
      - sh
      - -c
      - exec setpriv --reuid $$(stat -c %u /report) --regid $$(stat -c %g /report) --clear-groups
        tambour-loadtest --remote --out /report --servers ${SERVERS:-all} ${FLAGS:-}

  # Each of these starts its server afresh, on the first core, for every round.
  tambour: { <<: *confined, command: tambour-loadtest --host tambour }
  tambour-async: { <<: *confined, command: tambour-loadtest --host tambour-async }
  tambour-axum: { <<: *confined, command: tambour-loadtest --host tambour-axum }
  axum-async: { <<: *confined, command: tambour-loadtest --host axum-async }
  axum: { <<: *confined, command: tambour-loadtest --host axum }
  actix: { <<: *confined, command: tambour-loadtest --host actix }
  may: { <<: *confined, command: tambour-loadtest --host may }
  go: { <<: *confined, command: tambour-loadtest --host go }
  threads: { <<: *confined, command: tambour-loadtest --host threads }
  tambour-resp: { <<: *confined, command: tambour-loadtest --host tambour-resp }
  tokio-resp: { <<: *confined, command: tambour-loadtest --host tokio-resp }
  floor: { <<: *confined, command: tambour-loadtest --host floor }

  # The databases keep off the first core.
  redis:
    <<: *database
    command:
      - sh
      - -c
      - taskset -p fffffffe $$$$ >/dev/null; exec redis-server --protected-mode no --save '' --loglevel warning
  postgres:
    <<: *database
    stop_signal: SIGINT
    environment: { PGDATA: /tmp/data }
    command:
      - sh
      - -c
      - taskset -p fffffffe $$$$ >/dev/null; initdb -U postgres -A trust -E UTF8 --no-sync >/dev/null &&
        echo 'host all all samenet trust' >> $$PGDATA/pg_hba.conf && exec postgres -h '*' -k /tmp -F -N 600

  # Only with `--profile replicas`; see replicas.yaml.
  replica1: &replica
    extends: { file: replicas.yaml, service: replica }
    profiles: [replicas]
  replica2: *replica
  replica3: *replica
  balancer:
    extends: { file: replicas.yaml, service: balancer }
    profiles: [replicas]
    depends_on: [replica1, replica2, replica3]

networks:
  default:
    internal: true
  replicas:
