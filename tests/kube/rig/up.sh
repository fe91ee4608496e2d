#!/bin/bash
# usage: [CLUSTERS="a:2 b:1"] [PROXY_MODE=iptables|nftables] [TOOLS=DIR] up.sh STATE_DIR
# Starts real Kubernetes clusters in namespaces. Needs root, and `scripts/setup.sh kube`.
# Use them with in.sh; stop them with down.sh, also after a failed start.
set -euo pipefail
STATE=$(realpath -m "${1:?usage: up.sh STATE_DIR}")
# shellcheck source=lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=lib/pki.sh
. "$ROOT/lib/pki.sh"
# shellcheck source=lib/images.sh
. "$ROOT/lib/images.sh"

[[ ! -e $STATE ]] || die "$STATE exists: run down.sh on it first"
for path in "$STATE" "$ROOT" "$TOOLS"; do
    [[ ! $path =~ ^/(var|opt|run|etc)/ ]] || die "$path would be hidden by the nodes' own mounts"
done

mkdir -p "$STATE"/{pids,logs,images}
touch "$STATE/.k8s-lab" "$STATE/cgroups"
each_cluster make_pki
build_images

if cgroup_v2; then
    # The caller's own cgroup holds processes, so it cannot have children with controllers.
    echo "/sys/fs/cgroup/k8s-lab-$$" >"$STATE/cgroups"
    make_cgroup "/sys/fs/cgroup/k8s-lab-$$"
    delegate "/sys/fs/cgroup/k8s-lab-$$"
else
    # Under the caller's, so whatever limits the caller has still apply.
    for c in $CONTROLLERS; do
        own=$(awk -F: -v c="$c" '$2 == c || $2 == "name=" c {print $3}' /proc/self/cgroup)
        [[ $own ]] || die "no separate cgroup v1 hierarchy for $c"
        make_cgroup "/sys/fs/cgroup/$c${own%/}/k8s-lab-$$"
        echo "/sys/fs/cgroup/$c${own%/}/k8s-lab-$$" >>"$STATE/cgroups"
    done
fi

trap '(($? == 0)) || tail -n 8 "$STATE"/logs/*.log | cut -c1-400 >&2' EXIT
log "starting $CLUSTERS"
env -i STATE="$STATE" TOOLS="$TOOLS" CLUSTERS="$CLUSTERS" PROXY_MODE="$PROXY_MODE" HOME="$STATE" \
    setsid -f unshare --net --mount --pid --fork "$ROOT/lib/lab.sh" </dev/null >"$STATE/logs/router.log" 2>&1
wait_for 10 live_pid router

k() { "$ROOT/in.sh" "$STATE" "$1" kubectl "${@:2}"; }
install_dns() {
    wait_for 180 k "$1" get --raw /readyz
    log "$1: API ready"
    k "$1" apply -f "$ROOT/lib/coredns.yaml" >/dev/null
}
await_cluster() {
    local n
    for ((n = 1; n <= $3; n++)); do wait_for 120 k "$1" wait --for=condition=Ready "node/$1$n"; done
    log "$1: nodes ready"
    k "$1" -n kube-system rollout status deployment/coredns --timeout=90s >/dev/null
    wait_for 60 k "$1" get serviceaccount default
    log "$1: DNS ready"
}
each_cluster install_dns
each_cluster await_cluster
