#!/usr/bin/env bash
# test-kernel.sh VMLINUZ BINARY [TEST ARGUMENTS...]: runs the lab's tests of BINARY on another kernel, in a virtual
# machine that sees this one's files and has no network. VNG_OPTIONS go to virtme-ng.
set -euo pipefail
kernel=$(realpath -e "${1:?give a kernel image}") binary=$(realpath -e "$2")
shift 2
cd "$(dirname "$0")/.."

built=$(cargo test --locked --workspace --test lab --no-run --message-format json)
executable() { jq -r --arg name "$1" 'select(.target.name == $name).executable // empty' <<<"$built"; }

# The tests know only the path of the unoptimised binary, which an emulator would crawl through.
printf -v commands '%q ' mount --bind "$binary" "$(executable causeway)"
printf -v commands '%s && uname -sr && %s' "$commands" "$(printf '%q ' "$(executable lab)" "$@")"

read -ra options <<<"${VNG_OPTIONS:-}"
cd cli
PATH=$HOME/.cache/causeway/virtme-ng/bin:$PATH vng --run "$kernel" --user root --cpus 2 --memory 8G --force-9p \
    --append rootflags=version=9p2000.L,trans=virtio,access=any,msize=524288,cache=loose \
    "${options[@]}" --exec "$commands" </dev/null
