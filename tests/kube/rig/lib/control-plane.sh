#!/bin/bash
# PID 1 of a cluster's control plane. As on AKS, it is not a node.
set -euo pipefail
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
cluster=$1 ip=10.10.$2.10
logs=$STATE/logs/$cluster
record_pid "$cluster-cp"
mount -t proc proc /proc
hostname "$cluster-cp"
cd "$STATE/$cluster/pki"

etcd --data-dir "$STATE/$cluster/etcd" --unsafe-no-fsync --heartbeat-interval 50 --election-timeout 250 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    >"$logs-etcd.log" 2>&1 &
wait_for 60 curl -fsS http://127.0.0.1:2379/health

kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$ip" \
    --tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --client-ca-file ca.crt \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
    --service-cluster-ip-range "$SERVICE_CIDR" \
    --service-account-issuer "https://$ip:6443" \
    --service-account-key-file sa.pub --service-account-signing-key-file sa.key \
    --kubelet-client-certificate admin.crt --kubelet-client-key admin.key \
    --kubelet-certificate-authority ca.crt --kubelet-preferred-address-types InternalIP \
    >"$logs-apiserver.log" 2>&1 &
wait_for 180 curl -fsS --cacert ca.crt "https://$ip:6443/readyz"

kube-controller-manager --kubeconfig controller-manager.kubeconfig --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file sa.key --root-ca-file ca.crt \
    --cluster-signing-cert-file ca.crt --cluster-signing-key-file ca.key \
    --flex-volume-plugin-dir "$STATE/$cluster/flexvolume" \
    --kube-api-qps 200 --kube-api-burst 400 \
    >"$logs-controller-manager.log" 2>&1 &
kube-scheduler --kubeconfig scheduler.kubeconfig --leader-elect=false --secure-port 0 \
    >"$logs-scheduler.log" 2>&1 &

sleep infinity & wait
