# shellcheck shell=bash disable=SC2034
# Shared settings. Source this with STATE set to the state directory.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
: "${TOOLS:=$HOME/.cache/causeway/kubernetes}"   # conda prefix with Kubernetes, Helm and CoreDNS
: "${CLUSTERS:=a:2 b:1}"       # NAME:NODES ...
: "${PROXY_MODE:=iptables}"    # kube-proxy mode: iptables or nftables
export PATH=$TOOLS/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin

# Cluster I is on 10.10.I.0/24: router .1, control plane .10, node N .(10+N).
# Pod and Service ranges are the same in every cluster, on purpose.
POD_NET=10.244                 # node N owns $POD_NET.N.0/24
SERVICE_CIDR=10.96.0.0/16
API_SERVICE_IP=10.96.0.1
DNS_IP=10.96.0.10
CONTROLLERS="cpu cpuacct cpuset memory devices freezer blkio pids systemd"   # on cgroup v1

cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

# delegate DIR: let the children of a cgroup v2 folder, which must hold no process, use all its controllers.
delegate() { sed 's/[^ ]*/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }

log() { printf '[%3ss] %s\n' "$SECONDS" "$*" >&2; }
die() { log "error: $*"; exit 1; }

# each_cluster FN: call FN NAME INDEX NODES for every cluster.
each_cluster() {
    local spec index=0
    for spec in $CLUSTERS; do "$1" "${spec%:*}" $((++index)) "${spec#*:}"; done
}

# wait_for SECONDS COMMAND...: retry COMMAND until it succeeds.
wait_for() {
    local deadline=$((SECONDS + $1)); shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting for: $*"
        sleep 0.3
    done
}

# record_pid NAME: save our pid and start time as the machine sees them.
# Call it before mounting a new /proc.
record_pid() {
    local stat; read -ra stat </proc/self/stat
    echo "${stat[0]} ${stat[21]}" >"$STATE/pids/$1"
}

# live_pid NAME: print the recorded pid, if it is still the same process.
live_pid() {
    local pid started stat
    { read -r pid started <"$STATE/pids/$1" && read -ra stat <"/proc/$pid/stat"; } 2>/dev/null &&
        [[ ${stat[21]} == "$started" && ${stat[2]} != Z ]] && echo "$pid"
}

# make_cgroup DIR: a cgroup v1 cpuset takes no process until it has CPUs and memory nodes.
make_cgroup() {
    local f; mkdir "$1"
    if cgroup_v2; then return; fi
    for f in cpuset.cpus cpuset.mems; do
        if [[ -e $1/$f ]]; then cat "$1/../$f" >"$1/$f"; fi
    done
}

# join_cgroup NAME: move this shell into a new child of the lab's cgroup, in every hierarchy.
join_cgroup() {
    local dir
    while read -r dir; do
        make_cgroup "$dir/$1"
        echo 0 >"$dir/$1/cgroup.procs"
    done <"$STATE/cgroups"
}
