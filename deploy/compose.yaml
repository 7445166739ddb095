# A cluster on one machine, for trying btrlog and for developing against it. See docs/operating/deployment.md.
name: btrlog

x-environment: &environment
  BTRLOG_STORE: s3://btrlog/wal
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ALLOW_HTTP: "true"
  AWS_ACCESS_KEY_ID: &user btrlog
  AWS_SECRET_ACCESS_KEY: &password ${MINIO_PASSWORD:-only-for-trying}

x-btrlog: &btrlog
  image: btrlog:local
  # No registry has it. The service `setup` builds it.
  pull_policy: never
  # As process 1, a client would ignore Ctrl-C.
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *btrlog
  command:
    - node
    - --dir=/var/lib/btrlog/node
    - --journal-size=256MiB
    - --listen=0.0.0.0:7400
    - --metrics=0.0.0.0:9400
    - --secret=/etc/btrlog/secret
  depends_on:
    setup: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9400/readyz"]
    interval: 2s
    timeout: 5s
    start_period: 5m
  restart: unless-stopped
  stop_grace_period: 30s

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: *user
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]
    restart: unless-stopped

  # Makes the bucket and the cluster's secret, unless they exist.
  setup:
    <<: *btrlog
    build: {context: .., dockerfile: deploy/Dockerfile}
    entrypoint: [sh, -euc]
    command:
      - |
        bucket() {
          curl --silent --show-error --fail --output /dev/null --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 \
            --user "$$AWS_ACCESS_KEY_ID:$$AWS_SECRET_ACCESS_KEY" --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
            "$$@" "$$AWS_ENDPOINT_URL/btrlog"
        }
        tries=0
        until bucket --head 2>/dev/null || bucket --request PUT; do
          [ $$((tries += 1)) -lt 60 ]
          sleep 1
        done
        [ -e /etc/btrlog/secret ] || btrlog key init --out /etc/btrlog/secret
    environment: *environment
    volumes: ["secret:/etc/btrlog"]
    depends_on: [minio]

  node1:
    <<: *node
    environment: {<<: *environment, BTRLOG_ADVERTISE: node1}
    volumes: ["node1:/var/lib/btrlog", "secret:/etc/btrlog:ro"]

  node2:
    <<: *node
    environment: {<<: *environment, BTRLOG_ADVERTISE: node2}
    volumes: ["node2:/var/lib/btrlog", "secret:/etc/btrlog:ro"]

  node3:
    <<: *node
    environment: {<<: *environment, BTRLOG_ADVERTISE: node3}
    volumes: ["node3:/var/lib/btrlog", "secret:/etc/btrlog:ro"]

  # Its callers need a key. It has no TLS, so only this machine may reach it.
  gateway:
    <<: *btrlog
    command: [serve, --listen=0.0.0.0:8080, "--advertise=http://gateway:8080", --secret=/etc/btrlog/secret, --insecure]
    environment: *environment
    volumes: ["secret:/etc/btrlog:ro"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      node1: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8080/health"]
      interval: 2s
      timeout: 5s
    restart: unless-stopped
    stop_grace_period: 40s

  # docker compose run --rm client status
  # It depends on no node, or each run would restart one that was stopped on purpose.
  client:
    <<: *btrlog
    profiles: [client]
    command: [status]
    environment: {<<: *environment, BTRLOG_KEY_FILE: /etc/btrlog/secret}
    volumes: ["secret:/etc/btrlog:ro"]

volumes:
  minio:
  secret:
  node1:
  node2:
  node3:
