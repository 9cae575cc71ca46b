# Three members behind HAProxy. docs/install.md has the commands.
name: pombal

x-member: &member
  image: pombal:0.1.0
  healthcheck: { test: [CMD, pombal, status], interval: 30s }
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 1536m
  stop_grace_period: 30s
  restart: unless-stopped
  # The settings and credentials of a bucket, if there is one. See docs/bucket.md.
  env_file: [{ path: bucket.env, required: false }]
  secrets: [provider.key]
  configs: [{ source: settings, target: /etc/pombal/pombal.toml }]

x-environment: &environment
  POMBAL_CONFIG: /etc/pombal/pombal.toml
  POMBAL_IDLE_WHEN_REMOVED: "true"
  POMBAL_API__SHARED_URL: https://${DOMAIN:?set DOMAIN to the provider's host name}

services:
  a:
    <<: *member
    build: { context: ../../.., dockerfile: deploy/Dockerfile }
    environment:
      <<: *environment
      POMBAL_API__PUBLIC_URL: https://a.${DOMAIN}
      POMBAL_CLUSTER__ADVERTISE: a:7400
    ports: ["127.0.0.1:7401:7401"]
    volumes: ["a:/var/lib/pombal"]
  b:
    <<: *member
    environment:
      <<: *environment
      POMBAL_API__PUBLIC_URL: https://b.${DOMAIN}
      POMBAL_CLUSTER__ADVERTISE: b:7400
    ports: ["127.0.0.1:7402:7401"]
    volumes: ["b:/var/lib/pombal"]
  c:
    <<: *member
    environment:
      <<: *environment
      POMBAL_API__PUBLIC_URL: https://c.${DOMAIN}
      POMBAL_CLUSTER__ADVERTISE: c:7400
    ports: ["127.0.0.1:7403:7401"]
    volumes: ["c:/var/lib/pombal"]
  haproxy:
    image: haproxy:3.0-alpine
    environment: { DOMAIN: "${DOMAIN}", LISTEN: "${IPV6:+::}:8443" }
    ports: ["443:8443"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    secrets: [site.pem]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

configs:
  settings: { file: pombal.toml }
secrets:
  provider.key: { file: provider.key }
  site.pem: { file: site.pem }
volumes: { a: {}, b: {}, c: {} }
networks:
  default: { enable_ipv6: "${IPV6:-false}" }
