#!/bin/bash
# PID 1 of the lab. Its network namespace is the router, with no link to the machine's
# network. When it dies, the kernel ends every process and frees every mount and link.
set -euo pipefail
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
record_pid router
join_cgroup router
mount -n -t tmpfs -o mode=755 run /run   # -n: don't create /run/mount on the machine
echo "nameserver 127.0.0.1" >/run/resolv.conf
mount --bind /run/resolv.conf /etc/resolv.conf
ip link set lo up
sysctl -qw net.ipv4.ip_forward=1

# start_host NAME CLUSTER INDEX LAST_OCTET SCRIPT ARGS...
start_host() {
    local name=$1 cluster=$2 index=$3 octet=$4; shift 4
    ip netns add "$name"
    ip link add "to-$name" type veth peer name eth0 netns "$name"
    ip link set "to-$name" master "br-$cluster" up
    ip -n "$name" -batch - <<IP
link set lo up
link set eth0 up
addr add 10.10.$index.$octet/24 dev eth0
route add default via 10.10.$index.1
IP
    (
        join_cgroup "$name"   # before unshare --cgroup, so that it becomes the host's root cgroup
        exec nsenter --net="/run/netns/$name" \
            unshare --mount --uts --ipc --cgroup --pid --fork "$@"
    ) >"$STATE/logs/$name.log" 2>&1 &
    if cgroup_v2; then
        # unshare stays behind in the host's root cgroup, which has to be empty to have children.
        wait_for 10 test -e "$STATE/pids/$name"
        echo $! >"$(<"$STATE/cgroups")/router/cgroup.procs"
    fi
}

start_cluster() {
    local cluster=$1 index=$2 nodes=$3 n
    ip link add "br-$cluster" type bridge
    ip addr add "10.10.$index.1/24" dev "br-$cluster"
    ip link set "br-$cluster" up
    start_host "$cluster-cp" "$cluster" "$index" 10 "$ROOT/lib/control-plane.sh" "$cluster" "$index"
    for ((n = 1; n <= nodes; n++)); do
        start_host "$cluster$n" "$cluster" "$index" $((10 + n)) "$ROOT/lib/node.sh" "$cluster" "$index" "$nodes" "$n"
    done
}

each_cluster start_cluster
sleep infinity & wait
