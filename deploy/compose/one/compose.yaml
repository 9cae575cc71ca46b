# One member, which gets its own certificate. docs/install.md has the commands.
name: pombal
services:
  pombal:
    image: pombal:0.1.0
    build: { context: ../../.., dockerfile: deploy/Dockerfile }
    environment:
      POMBAL_API__LISTEN: "[::]:8443"
      POMBAL_ADMIN__LISTEN: "[::]:7401"
    # The settings and credentials of a bucket, if there is one. See docs/bucket.md.
    env_file: [{ path: bucket.env, required: false }]
    ports: ["443:8443", "127.0.0.1:7401:7401"]
    # The settings, the key and the data.
    volumes: ["pombal:/var/lib/pombal"]
    healthcheck: { test: [CMD, pombal, status], interval: 30s }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1536m
    stop_grace_period: 30s
    restart: unless-stopped
volumes:
  pombal:
networks:
  default: { enable_ipv6: "${IPV6:-false}" }
