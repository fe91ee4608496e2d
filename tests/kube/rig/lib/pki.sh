# shellcheck shell=bash
# One CA and one service-account key per cluster, under $STATE/CLUSTER/pki.

# new_cert NAME SUBJECT [SANS], in the current directory.
new_cert() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 \
        -CA ca.crt -CAkey ca.key -keyout "$1.key" -out "$1.crt" -subj "$2" \
        -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
        ${3:+-addext "subjectAltName=$3"} 2>>openssl.log
}

# new_user SERVER NAME SUBJECT [SANS]: a certificate and NAME.kubeconfig.
new_user() {
    local server=$1; shift
    new_cert "$@"
    cat >"$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: default
clusters: [{name: default, cluster: {server: "$server", certificate-authority: $PWD/ca.crt}}]
users: [{name: default, user: {client-certificate: $PWD/$1.crt, client-key: $PWD/$1.key}}]
contexts: [{name: default, context: {cluster: default, user: default}}]
YAML
}

make_pki() (
    local cluster=$1 index=$2 nodes=$3 server=https://10.10.$2.10:6443 n
    umask 077
    mkdir -p "$STATE/$cluster/pki"
    cd "$STATE/$cluster/pki" || exit
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 \
        -keyout ca.key -out ca.crt -subj "/CN=cluster-$cluster" 2>>openssl.log
    openssl genrsa -out sa.key 2048
    openssl rsa -in sa.key -pubout -out sa.pub 2>>openssl.log
    new_cert apiserver /CN=kube-apiserver \
        "IP:10.10.$index.10,IP:$API_SERVICE_IP,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
    new_user "$server" admin /O=system:masters/CN=admin
    new_user "$server" controller-manager /CN=system:kube-controller-manager
    new_user "$server" scheduler /CN=system:kube-scheduler
    new_user "$server" kube-proxy /CN=system:kube-proxy
    for ((n = 1; n <= nodes; n++)); do
        new_user "$server" "$cluster$n" "/O=system:nodes/CN=system:node:$cluster$n" "IP:10.10.$index.$((10 + n))"
    done
)
