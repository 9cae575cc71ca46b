# Every target sets up what it needs. docs/development.md says how.

CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR

# The cargo profile of run, test and sandbox. The long runs always use release.
PROFILE ?= dev
BIN_DIR = $(abspath $(CARGO_TARGET_DIR))/$(PROFILE:dev=debug)
RELEASE_BINARY = $(abspath $(CARGO_TARGET_DIR))/release/pombal

CARGO = scripts/with-rocksdb cargo
# One choice of packages for each profile, so that the targets share their dependencies' builds.
PACKAGES = --workspace
SELECTION = --locked $(PACKAGES) --profile $(PROFILE)
TESTBED = POMBAL_BIN="$(BIN_DIR)/pombal" scripts/with-testbed
# More than the cores, since system tests also wait: for time-outs, and for their turn at a testbed.
THREADS = RUST_TEST_THREADS=$${RUST_TEST_THREADS:-$$(($$(nproc) + 2))}
# Cargo stays outside the namespace, where it can download; each test binary gets a namespace of its own.
ISOLATED = --config 'target."cfg(unix)".runner = ["$(CURDIR)/scripts/isolated"]'

.PHONY: help run build dist sandbox test test-deploy test-long test-idle-calls test-upgrade soak test-mutants fuzz bench bench-partitions test-install test-pombo-vectors lint test-tools
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-19s %s\n", $$1, $$2 }' Makefile

run: ## Build and start `pombal dev`; ARGS passes flags
	@scripts/install-packages build
	$(CARGO) run --locked --profile $(PROFILE) -p pombal -- dev $(ARGS)

build: ## Build the release binary
	@scripts/install-packages build
	$(CARGO) build --locked --release -p pombal

dist: build ## Pack the release binary and the manual into dist/
	@scripts/dist "$(RELEASE_BINARY)"

sandbox: ## Start a local chain, Streamr network and provider for app development; ARGS=--plain turns TLS off
	@scripts/install-packages build testbed
	$(CARGO) build $(SELECTION)
	$(TESTBED) "$(BIN_DIR)/sandbox" $(ARGS)

test: test-tools ## Run the unit and system tests; ARGS picks some
	$(CARGO) build $(SELECTION) --bins --tests --examples
	$(THREADS) $(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --no-fail-fast $(ARGS)

test-deploy: test-tools ## Run the chart, the proxies' settings, the alerts and the install guide against the real programs
	$(CARGO) build $(SELECTION) --bins --test deploy
	$(TESTBED) scripts/with-tools deploy $(CARGO) test $(SELECTION) $(ISOLATED) --test deploy $(ARGS)
	scripts/with-tools deploy cargo deny --locked check bans licenses sources

test-long soak bench bench-partitions: PROFILE = release
# Without the other crates' unit tests, whose paused clock for tokio would get into the binary and need a second build.
test-long soak bench bench-partitions: PACKAGES = -p pombal -p pombal-tests

test-long: test-tools ## Run the tests that move gigabytes or wait for minutes
	$(CARGO) build $(SELECTION) --bins --test long
	$(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test long -- --nocapture --test-threads 1
	OUTAGE_SECONDS=60 $(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test system -- quorum
	DISK_MIB=1024 $(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test system -- a_scrub_fits

test-idle-calls: test-tools ## Count an idle provider's RPC calls for an hour; MINUTES sets another time
	$(CARGO) build $(SELECTION) --bins --test idle_calls
	$(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test idle_calls -- --nocapture

# The release of format 1.
OLD_RELEASE = 9f224b0effb53278507dd1a21a2b5d5e1597c593
test-upgrade: test-tools ## Upgrade three members from the release of format 1 under load, and go back from halfway
	$(CARGO) build $(SELECTION) --bins --test upgrade
	old=$$(scripts/build-old-release $(OLD_RELEASE)) && POMBAL_OLD_BIN="$$old" \
		$(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test upgrade -- --nocapture --test-threads 1 $(ARGS)

SEEDS ?= 1-50
soak: test-tools ## Run many schedules of faults; SEEDS is like 7 or 1-50
	$(CARGO) build $(SELECTION) --bins --test faults
	SEEDS=$(SEEDS) AT_ONCE=4 $(TESTBED) $(CARGO) test $(SELECTION) $(ISOLATED) --test faults -- --nocapture

test-mutants: test-tools ## Show that the fault harness fails when a safeguard is taken out
	scripts/with-testbed scripts/with-rocksdb scripts/test-mutants

fuzz: ## Fuzz the parsers for ten minutes each; ARGS picks frame, message or query
	@scripts/install-packages build
	scripts/with-rocksdb scripts/fuzz $(ARGS)

bench: test-tools ## Measure the release binary beside etcd, NATS and nginx; ARGS=reads picks a part
	$(CARGO) build $(SELECTION) --bins
	$(TESTBED) scripts/with-tools bench scripts/isolated "$(BIN_DIR)/bench" speed --out "$(BIN_DIR)/bench.json" $(ARGS)

bench-partitions: test-tools ## Hold 20,000 idle partitions among stock nodes, and print what it costs
	$(CARGO) build $(SELECTION) --bins
	$(TESTBED) scripts/isolated "$(BIN_DIR)/bench" partitions $(ARGS)

test-install: test-tools build ## Install from the archive and from git, and try both binaries
	archive=$$(scripts/dist "$(RELEASE_BINARY)") && scripts/with-rocksdb scripts/test-install "$$archive"

test-pombo-vectors: ## Check signatures against the Pombo app's own test data; DIR is its docs folder
	@test -d "$(DIR)" || { echo "set DIR to the folder that holds Pombo's *-vectors.json" >&2; exit 1; }
	POMBO_VECTORS="$(abspath $(DIR))" $(CARGO) test $(SELECTION) --test pombo_app

lint: ## Check formatting, and lint the Rust, JavaScript and shell code
	@scripts/install-packages build testbed lint
	cargo fmt --all --check
	for mutant in tests/mutants/*.patch; do git apply --check "$$mutant" || exit; done
	shellcheck --external-sources --source-path=SCRIPTDIR scripts/* .ci/run
	cd tests/testbed && ../../scripts/with-testbed sh -c 'node_modules/.bin/eslint --max-warnings 0 . && node_modules/.bin/tsc'
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --test deploy --test idle_calls --test long --test pombo_app --test upgrade -- -D warnings

# Fails before the long build if tests could not run.
test-tools:
	@scripts/install-packages build testbed
	@scripts/isolated true
