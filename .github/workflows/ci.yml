name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The long targets run weekly and on request.
        target: ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request') && '["lint", "test", "test-deploy"]' || '["test-long", "test-install", "soak", "test-mutants", "fuzz"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component rustfmt,clippy && rustup default 1.95
      # With it, RocksDB is fetched instead of compiled.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.target }}
          cache-directories: ~/.cache/pombal
      - name: Allow the tests their network namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}

  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories

  kind:
    name: The image and the chart on kind
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: helm/kind-action@v1
        with:
          cluster_name: pombal
      - run: docker build --file deploy/Dockerfile --tag pombal:0.1.0 .
      - run: kind load docker-image pombal:0.1.0 --name pombal
      - run: kubectl label namespace default pod-security.kubernetes.io/enforce=restricted
      - run: kubectl create secret generic provider --from-literal "provider.key=$(openssl rand -hex 32)"
      - run: helm install pombal helm/pombal --values .github/kind-values.yaml --wait
      - run: helm test pombal --logs
      - name: Grow to five, and restart them all
        run: helm upgrade pombal helm/pombal --reuse-values --set replicas=5 --set settings.log.format=text --wait --timeout 10m
      - run: helm test pombal --logs
