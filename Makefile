# `make demo`, `make test` and `make bench` each install what they need.

BINARY := $(or $(CARGO_TARGET_DIR),target)/release/causeway
export PATH := $(PATH):$(HOME)/.cache/causeway/bin

.PHONY: build demo test lint bench

build:
	scripts/setup.sh build
	cargo build --locked --release

demo: build
	scripts/setup.sh demo
	$(BINARY) demo

test:
	scripts/setup.sh build demo test
	cargo test --locked --workspace

lint:
	scripts/setup.sh build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo deny --locked check licenses bans sources
	git ls-files '*.sh' .ci/run | xargs shellcheck --external-sources

# The harness only starts programs, so it needs no optimised build of its own.
bench: build
	scripts/setup.sh demo bench
	CAUSEWAY=$(abspath $(BINARY)) ZTUNNEL=$(abspath $(ZTUNNEL)) cargo bench --locked --workspace --profile dev --bench peers
