#!/bin/bash
# usage: in.sh STATE_DIR CLUSTER COMMAND...   run in the router's network as the cluster's admin
#        in.sh STATE_DIR NODE COMMAND...      run on a node (a1, a2, b1, ...)
set -euo pipefail
STATE=$(realpath "${1:?state directory}") target=${2:?cluster or node}; shift 2
# shellcheck source=lib/common.sh
. "$(dirname "$0")/lib/common.sh"
if [[ -d $STATE/$target/pki ]]; then
    pid=$(live_pid router) || die "the lab is not running"
    exec nsenter -t "$pid" --net --mount \
        env -i -C "$PWD" PATH="$PATH" HOME="$STATE" KUBECONFIG="$STATE/$target/pki/admin.kubeconfig" "$@"
fi
pid=$(live_pid "$target") || die "no running cluster or node named $target"
exec nsenter -t "$pid" --net --mount --pid --uts --ipc env -i PATH="$PATH" "$@"
