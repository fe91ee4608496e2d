# Each target installs what it needs.

PROFILE := release
TARGET := $(or $(CARGO_TARGET_DIR),target)
BINARY := $(TARGET)/$(PROFILE:dev=debug)/causeway
IMAGE := $(TARGET)/causeway-image.tar
export PATH := $(PATH):$(HOME)/.cache/causeway/bin:$(HOME)/.cache/causeway/kubernetes/bin

.PHONY: build image demo test test-kernel lint bench soak

# Static, because the same binary is the CNI plugin, which runs on the node itself.
build:
	scripts/setup.sh build
	cargo rustc --locked --profile $(PROFILE) --package causeway --bin causeway -- -C target-feature=+crt-static

image: build
	scripts/setup.sh image
	scripts/image.sh $(BINARY) $(IMAGE)

demo: build
	scripts/setup.sh demo
	$(BINARY) demo

# Lab tests spend much of their time waiting, so there is one more at a time than there are cores.
test:
	scripts/setup.sh build demo test
	cargo test --locked --workspace -- --test-threads $$(($$(nproc) + 1))
	tests/kube/run.sh

# Optimised, for an emulator's sake, and not static, since one test preloads a false clock.
test-kernel:
	$(if $(wildcard $(KERNEL)),,$(error set KERNEL to a kernel image))
	scripts/setup.sh build demo test kernel
	cargo build --locked --profile $(PROFILE) --package causeway
	scripts/test-kernel.sh "$(KERNEL)" $(BINARY) $(TESTS)

lint:
	scripts/setup.sh build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo deny --locked check licenses bans sources
	ruff check --no-cache --line-length 110
	ruff format --no-cache --check --line-length 110 tests
	git ls-files '*.sh' .ci/run | xargs shellcheck --external-sources --source-path=SCRIPTDIR

# Only the harness's own code is optimised: it shares the cores, and stands in for 1,000 proxies.
BENCH := CHART=$(abspath $(TARGET))/failover.svg CAUSEWAY=$(abspath $(BINARY)) ZTUNNEL=$(abspath $(ZTUNNEL)) ENVOY=$(HOME)/.cache/causeway/envoy/envoy/_bin/envoy \
	cargo bench --locked --workspace --profile dev --config profile.dev.package.causeway.opt-level=2
BENCHES := peers failover upgrade sharing features scale

bench: build
	scripts/setup.sh demo bench $(if $(filter kubernetes,$(BENCH_SOURCE)),api-server)
	$(BENCH) $(addprefix --bench ,$(BENCHES))

soak: build
	scripts/setup.sh demo bench
	$(BENCH) --bench soak
