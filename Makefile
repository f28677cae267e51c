ENV := bash scripts/env.sh
COMMA := ,
AGENT := $(or $(CARGO_TARGET_DIR),target)/debug/ovn-nb-agent

.PHONY: build release demo test lint sandbox sandbox-down test-sandbox test-chaos test-cluster test-e2e test-kube-proxy test-life-cycle test-liveness test-metallb test-ovnkube bench bench-central bench-growth bench-failover bench-liveness

build:
	scripts/setup.sh
	$(ENV) cargo build --locked --bins --examples

demo: build
	$(ENV) scripts/demo.sh $(AGENT)

test: build
	$(ENV) cargo test --locked

lint:
	scripts/setup.sh lint
	$(ENV) cargo fmt --check
	$(ENV) cargo clippy --locked --all-targets -- -D warnings
	$(ENV) cargo clippy --locked --test '*' -- -D warnings
	shellcheck -x .ci/run scripts/*.sh sandbox/*.sh sandbox/userspace/* bench/node/run.sh
	$(ENV) actionlint .github/workflows/*.yaml

sandbox: build
	scripts/setup.sh docker
	sandbox/sandbox.sh up

sandbox-down:
	sandbox/sandbox.sh down

test-sandbox: FORMS = central,shared interconnect,shared interconnect,local
test-cluster: FORMS = $(foreach mode,shared local,ovnkube,$(mode) ovnkube,$(mode),egress-ip ovnkube,$(mode),kernel ovnkube,$(mode),moves ovnkube,$(mode),networks ovnkube,$(mode),openshift) \
	ovnkube,shared,vlan ovnkube,shared,kubelet
test-chaos: FORMS = $(foreach mode,shared local,interconnect,$(mode),chaos interconnect,$(mode),chaos,on-demand) \
	$(if $(OVNKUBE),ovnkube$(COMMA)shared$(COMMA)chaos)
test-e2e: FORMS = ovnkube,shared,e2e,openshift
test-sandbox test-chaos test-cluster test-e2e: build
	scripts/setup.sh docker
	sandbox/test.sh $(FORMS)

test-kube-proxy: build
	scripts/setup.sh kube-proxy
	$(ENV) cargo test --locked --test kube_proxy --no-run
	$(ENV) unshare --map-root-user --net cargo test --offline --test kube_proxy -- --nocapture

test-life-cycle: build
	scripts/setup.sh kube-proxy
	$(ENV) cargo test --locked --test life_cycle --no-run
	$(ENV) unshare --map-root-user --net cargo test --offline --test life_cycle -- --test-threads 1 --nocapture $(TESTS)

bench-liveness: WHICH = --ignored
test-liveness bench-liveness: build
	scripts/setup.sh kube-proxy
	$(ENV) cargo test --locked --lib -- --nocapture liveness:: $(WHICH)
	$(ENV) cargo test --locked --test liveness --no-run
	$(ENV) unshare --map-root-user --net cargo test --offline --test liveness -- --test-threads 1 --nocapture $(WHICH)

test-metallb: build
	scripts/setup.sh docker kube-proxy
	$(ENV) cargo test --locked --test metallb --no-run
	$(ENV) unshare --map-root-user --net cargo test --offline --test metallb -- --nocapture --test-threads 1
	sandbox/test.sh $(if $(OVNKUBE),$(foreach variant,metallb vrf,ovnkube$(COMMA)shared$(COMMA)$(variant)$(COMMA)openshift),interconnect$(COMMA)shared$(COMMA)metallb)

test-ovnkube: build
	scripts/setup.sh ovnkube
	$(ENV) cargo test --locked --test ovnkube -- --nocapture

# A harness is built for debugging, which is quicker, and measures the release build.
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release/ovn-nb-agent
HARNESS := PROGRAM=$(or $(PROGRAM),$(RELEASE)) PATIENCE=1800 $(ENV) cargo bench --locked --profile dev

release: build
	$(ENV) cargo build --locked --release

bench: release
	scripts/setup.sh docker kube-proxy
	$(HARNESS) --bench node --config 'target."cfg(unix)".runner="bench/node/run.sh"' -- $(STEPS)
	$(HARNESS) --bench growth

bench-central:
	scripts/setup.sh $(if $(OVNKUBE),ovnkube)
	PATIENCE=1800 $(ENV) cargo bench --locked --bench scale

bench-growth:
	scripts/setup.sh
	$(ENV) cargo test --locked --lib -- --ignored --nocapture benchmark_growth
	PATIENCE=600 $(ENV) cargo test --locked --test integration -- --ignored --nocapture --test-threads 1 benchmark_

bench-failover: export SANDBOX_NETWORK = $(if $(OVNKUBE),ovnkube,interconnect)
bench-failover: sandbox
	$(ENV) cargo test --locked --test sandbox -- --ignored --nocapture --test-threads 1 failover:: \
		$(if $(OVNKUBE),,--skip ovnkube); status=$$?; sandbox/sandbox.sh down; exit $$status
