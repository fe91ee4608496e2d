#!/usr/bin/env bash
# usage: test-kernel.sh VMLINUZ BINARY [ARGUMENTS FOR THE TESTS...]
# Runs the lab's tests of BINARY on another kernel, in a virtual machine that can read this one's files and has no
# network. VNG_OPTIONS go to virtme-ng.
set -euo pipefail
kernel=$(realpath -e "${1:?name a kernel image}") binary=$(realpath -e "$2")
shift 2
cd "$(dirname "$0")/../cli"

built=$(cargo test --locked --workspace --test lab --no-run --message-format json)
executable() { jq -r --arg name "$1" 'select(.target.name == $name).executable // empty' <<<"$built"; }
tests=$(executable lab) tested=$(executable causeway)
disk=${tested%/*/*}/tmp

[[ $("$tests" --list "$@") == *": test"* ]] || { echo "No test matches: $*" >&2; exit 1; }

# A file, since the kernel's command line is short.
commands=$(mktemp)
trap 'rm "$commands"' EXIT
cat >"$commands" <<SCRIPT
# The tests know one path for the binary, and one for a folder that is not on a tmpfs.
mount --bind ${binary@Q} ${tested@Q}
mount -t ramfs disk ${disk@Q}
ulimit -n 20000
uname -sr
${tests@Q} ${*@Q}
SCRIPT

read -ra options <<<"${VNG_OPTIONS:-}"
PATH=$HOME/.cache/causeway/virtme-ng/bin:$PATH vng --run "$kernel" --user root --cpus 2 --memory 8G --force-9p \
    --append rootflags=version=9p2000.L,trans=virtio,access=any,msize=524288,cache=loose \
    "${options[@]}" --exec "bash -e $commands" </dev/null
