ENV := bash scripts/env.sh
AGENT := $(or $(CARGO_TARGET_DIR),target)/debug/ovn-nb-agent

.PHONY: build demo test lint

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
	shellcheck -x .ci/run scripts/*.sh sandbox/*.sh
