# shellcheck shell=bash
# What the scenarios are written with. Cluster a is uksouth, with nodes a1 and a2; cluster b is eastus2, with b1;
# cluster c is westus, with c1.
: "${here:?}" "${work:?}"
target=$(realpath "${CARGO_TARGET_DIR:-target}")
rig=$work/rig
passed=0

# on CLUSTER|NODE COMMAND...
on() { "$here/rig/in.sh" "$rig" "$@"; }
a() { on a kubectl "$@"; }
b() { on b kubectl "$@"; }
c() { on c kubectl "$@"; }
helm4() { on "$1" helm "${@:2}"; }
helm3() { on "$1" ~/.cache/causeway/helm3/bin/helm "${@:2}"; }
causeway() { "$work/causeway" "$@"; }
# With a context for each cluster, named as in the mesh. The current one is uksouth.
op() { on a env "KUBECONFIG=$work/contexts" "$work/causeway" "$@"; }

start_clusters() {
    cp "$target/debug/causeway" "$work/"
    export CLUSTERS="a:2 b:1 c:1"
    # Nothing of Causeway's runs yet. Kubernetes itself fails to start now and then, for a reason not yet known.
    if ! "$here/rig/up.sh" "$rig"; then
        KEEP_LOGS=$target/rig-logs "$here/rig/down.sh" "$rig"
        echo "The clusters did not start; their logs are in $target/rig-logs. Starting them once more."
        "$here/rig/up.sh" "$rig"
    fi
    local node
    for node in a1 a2 b1 c1; do on "$node" ctr -n k8s.io images import "$target/causeway-image.tar" >/dev/null; done
    for node in a:uksouth b:eastus2 c:westus; do
        "${node%:*}" config view --raw --flatten -o json | jq --arg name "${node#*:}" '
            (.clusters[0], .users[0], .contexts[0]).name = $name | .contexts[0].context = {cluster: $name, user: $name}'
    done | jq -s '{apiVersion: "v1", kind: "Config", "current-context": "uksouth",
        clusters: map(.clusters[0]), users: map(.users[0]), contexts: map(.contexts[0])}' >"$work/contexts"
}

# scenario FUNCTION: its name says what it shows. A failure ends the run.
scenario() {
    local started=$SECONDS
    printf 'test %s ... ' "$1"
    exec 3>&1 4>&2 >"$work/output" 2>&1
    running=$1
    "$1"
    running=
    exec >&3 2>&4
    passed=$((passed + 1))
    echo "ok ($((SECONDS - started)) s)"
}

finish() {
    local status=$? cluster
    set +e
    if [[ ${running:-} ]]; then
        exec >&3 2>&4
        echo FAILED
        tail -n 30 "$work/output"
        for cluster in a b; do
            "$cluster" get pods --all-namespaces -o wide
            "$cluster" -n causeway-system logs -l app.kubernetes.io/part-of=causeway --prefix --tail 15
        done
    fi
    jobs -p | xargs -r kill
    if [[ ${KEEP:-} ]]; then
        echo "Use the clusters with $here/rig/in.sh $rig, and remove them with $here/rig/down.sh $rig"
    else
        "$here/rig/down.sh" "$rig" && rm -rf "$work"
    fi
    echo "$passed passed, $((status != 0)) failed"
}

fail() {
    echo "failed: $*" >&2
    return 1
}

# eventually COMMAND...: the limit only turns a hang into a failure.
eventually() {
    local deadline=$((SECONDS + 120))
    until "$@" >"$work/attempt" 2>&1; do
        ((SECONDS < deadline)) || { cat "$work/attempt"; fail "gave up waiting for: $*"; return; }
        sleep 0.3
    done
}

# says PATTERN COMMAND...: its output, errors included, matches.
says() {
    local output
    output=$("${@:2}" 2>&1) || true
    [[ $output =~ $1 ]] || fail "${*:2} said \"$output\", not /$1/"
}

refuses() { if "$@"; then fail "$* should have failed"; fi; }

# from CLUSTER POD SCRIPT: runs a shell script in a pod of namespace shop.
from() { "$1" -n shop exec "$2" -- sh -c "$3"; }
web() { from a deployment/web "$1"; }

# answers URL [TIMES]: the distinct pods that answer web's calls, on one line. A failed call shows as FAILED.
answers() {
    web "for i in \$(seq ${2:-1}); do timeout 10 wget -qO- '$1' 2>/dev/null || echo FAILED; done" | cut -d' ' -f1 | sort -u | xargs
}

# apply CLUSTER FILE: a manifest, with CLUSTER in it replaced by the cluster's name in the mesh.
apply() {
    local -A names=([a]=uksouth [b]=eastus2)
    sed "s/CLUSTER/${names[$1]}/" "$here/manifests/$2" | "$1" apply -f -
}

# steer CLUSTER FIELDS [KUBECTL_OPTION]: sets cart's TrafficPolicy. Traffic returns at once, so that no test waits for it.
steer() {
    "$1" apply "${@:3}" -f - <<<"{apiVersion: causeway.mesh/v1alpha1, kind: TrafficPolicy, metadata: {name: cart, namespace: shop},
        spec: {targetRefs: [{kind: Service, name: cart}], failback: {after: 0s, rampUp: 0s}, $2}}"
}

rolled_out() { "$1" -n "$2" rollout status "$3" --timeout=180s; }

mesh_ready() {
    rolled_out "$1" causeway-system deployment/causeway-control
    rolled_out "$1" causeway-system daemonset/causeway-proxy
}

all_captured() {
    "$1" -n shop get pods -l 'causeway.mesh/enabled!=false' -o json | jq -e '
        [.items[] | select(.metadata.deletionTimestamp | not)
            | any(.status.conditions[]; .type == "causeway.mesh/Captured" and .status == "True")] | length > 0 and all'
}

# in_netns NODE POD_PATTERN COMMAND...: runs the node's programs in a pod's network.
in_netns() {
    local netns
    netns=$(on "$1" sh -c "grep -l '\"$2' /var/lib/cni/results/*-eth0 | xargs cat" |
        jq -r '.result.interfaces[].sandbox // empty' | head -n 1)
    on "$1" nsenter "--net=${netns:?no such pod}" "${@:3}"
}

# Records all that passes between nodes. Every server's answer, and every call of the load, has a marker in it.
start_tap() {
    # Each packet takes 256 KiB of the buffer, so the default one loses any burst.
    "$here/rig/in.sh" "$rig" a tcpdump -i any -B 262144 -U --immediate-mode -Z root -w "$work/tap" 'not port 6443 and not port 10250' \
        2>"$work/tap.log" &
    tap=$!
    eventually grep -q listening "$work/tap.log"
}

tap_has_caught_up() {
    cat "$work/tap.log"
    on a1 bash -c 'echo END-OF-TAP >/dev/udp/10.10.1.1/9'
    grep -q END-OF-TAP "$work/tap"
}

# Succeeds if a marker was seen in clear.
stop_tap() {
    eventually tap_has_caught_up || exit
    kill "$tap"
    wait "$tap" || true
    grep -q MARKER "$work/tap"
}

# Steady new connections from web.
start_load() {
    web "rm -f /tmp/stop /tmp/load /tmp/stopped
        (until [ -e /tmp/stop ]; do timeout 5 wget -qO- '$1/?MARKER' || echo FAILED; sleep 0.03; done; touch /tmp/stopped) \
            </dev/null >/tmp/load 2>&1 &"
    eventually web 'grep -q MARKER /tmp/load'
}

# Prints what the load got.
stop_load() { web 'touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.1; done; cat /tmp/load'; }

no_call_failed() {
    stop_load >"$work/load"
    if grep -v MARKER "$work/load"; then fail "calls failed"; fi
}
