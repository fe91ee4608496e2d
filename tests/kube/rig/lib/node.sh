#!/bin/bash
# PID 1 of a node, in its own net, mount, PID, UTS, IPC and cgroup namespaces.
set -euo pipefail
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
cluster=$1 index=$2 nodes=$3 n=$4
name=$cluster$n ip=10.10.$index.$((10 + n))
dir=$STATE/$cluster/$name pki=$STATE/$cluster/pki logs=$STATE/logs/$name
trap 'log "node.sh failed at line $LINENO: $BASH_COMMAND"' ERR
record_pid "$name"
hostname "$name"

## File system. Paths not listed here are still the machine's own.
mkdir -p "$dir"/{etc,etc.work,opt,var/lib,var/log,var/tmp}
mount -t proc proc /proc
umount -n -l /etc/resolv.conf /run
mount -n -t tmpfs -o mode=755 run /run
mount -t overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/etc.work" etc /etc
mount --bind "$dir/opt" /opt
ln -s /run "$dir/var/run"
mount --bind "$dir/var" /var
mkdir -p /etc/cni/net.d /etc/containerd /etc/kubernetes/manifests /opt/cni/bin /run/netns /run/sysctl
rm -f /etc/{resolv.conf,hosts,machine-id}
echo "nameserver 127.0.0.1" >/etc/resolv.conf
printf '127.0.0.1 localhost\n%s %s\n' "$ip" "$name" >/etc/hosts
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

# Mounted from inside the cgroup namespace, each hierarchy shows only this node's subtree.
if cgroup_v2; then version=2; else version=1; fi
umount -l /sys
mount -t sysfs sysfs /sys
if ((version == 2)); then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
    wait_for 10 delegate /sys/fs/cgroup   # once lab.sh has moved our parent out
else
    mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
    for c in $CONTROLLERS; do
        mkdir "/sys/fs/cgroup/$c"
        mount -t cgroup -o "${c/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$c"
    done
fi
mount -o remount,bind,ro /sys

# These sysctls are global. Show the kubelet the values it wants; protectKernelDefaults
# makes it stop, rather than write, should it ever want another.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    key=${setting%=*}
    echo "${setting#*=}" >"/run/sysctl/${key##*/}"
    mount --bind "/run/sysctl/${key##*/}" "/proc/sys/$key"
done

# unshare made every mount private, so these peer groups reach this node's pods and no further.
mount --make-rshared /

## Network: routed pod ranges inside the cluster, masqueraded when leaving it.
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
for ((peer = 1; peer <= nodes; peer++)); do
    ((peer == n)) || ip route add "$POD_NET.$peer.0/24" via "10.10.$index.$((10 + peer))"
done
iptables -t nat -A POSTROUTING -s "$POD_NET.$n.0/24" ! -d "$POD_NET.0.0/16" -j MASQUERADE
cp /usr/lib/cni/{bridge,host-local,loopback,portmap} /opt/cni/bin/
cat >/etc/cni/net.d/10-bridge.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipMasq": false,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "$POD_NET.$n.0/24"}]]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}
]}
JSON

## Daemons.
cat >/etc/containerd/config.toml <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = true  # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
  conf_dir = "/etc/cni/net.d"
TOML
cat >/etc/kubernetes/kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $pki/ca.crt}}
tlsCertFile: $pki/$name.crt
tlsPrivateKeyFile: $pki/$name.key
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: cgroupfs
cgroupRoot: /
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
volumePluginDir: /var/lib/kubelet/volumeplugins
clusterDNS: [$DNS_IP]
clusterDomain: cluster.local
resolvConf: ""
YAML
cat >/etc/kubernetes/kube-proxy.yaml <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $pki/kube-proxy.kubeconfig}
mode: $PROXY_MODE
clusterCIDR: $POD_NET.0.0/16
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
YAML

# supervise COMMAND...: keep COMMAND running, as systemd would on a real node.
supervise() {
    while :; do
        "$@" >>"$logs-$1.log" 2>&1 &
        echo $! >"/run/$1.pid"
        wait $! || log "$1 exited with status $?, restarting it"
        sleep 1
    done &
}

supervise containerd
wait_for 60 test -S /run/containerd/containerd.sock
for image in "$STATE"/images/*.tar; do ctr -n k8s.io images import "$image"; done
wait_for 180 curl -fsS --cacert "$pki/ca.crt" "https://10.10.$index.10:6443/readyz"
supervise kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig "$pki/$name.kubeconfig" --node-ip "$ip"
wait_for 60 kubectl --kubeconfig "$pki/$name.kubeconfig" --cache-dir /run/kubectl get node "$name"
supervise kube-proxy --config /etc/kubernetes/kube-proxy.yaml

sleep infinity & wait
