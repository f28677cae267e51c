ENV := bash scripts/env.sh
AGENT := $(or $(CARGO_TARGET_DIR),target)/debug/ovn-nb-agent

.PHONY: build demo test lint sandbox sandbox-down test-sandbox test-cluster test-ovnkube bench bench-failover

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
	$(ENV) cargo clippy --locked --all-targets --test '*' -- -D warnings
	shellcheck -x .ci/run scripts/*.sh sandbox/*.sh

sandbox: build
	scripts/setup.sh docker
	sandbox/sandbox.sh up

sandbox-down:
	sandbox/sandbox.sh down

test-sandbox: FORMS = central,shared interconnect,shared interconnect,local
test-cluster: FORMS = $(foreach mode,shared local,ovnkube,$(mode) ovnkube,$(mode),egress-ip ovnkube,$(mode),kernel) \
	ovnkube,shared,vlan ovnkube,shared,kubelet
test-sandbox test-cluster: build
	scripts/setup.sh docker
	sandbox/test.sh $(FORMS)

test-ovnkube: build
	scripts/setup.sh ovnkube
	$(ENV) cargo test --locked --test ovnkube -- --nocapture

bench:
	scripts/setup.sh $(if $(OVNKUBE),ovnkube)
	PATIENCE=1800 $(ENV) cargo bench --locked --bench scale

bench-failover: sandbox
	$(ENV) cargo test --locked --test sandbox -- --ignored --nocapture failover::; status=$$?; sandbox/sandbox.sh down; exit $$status
