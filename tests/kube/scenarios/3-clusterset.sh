# shellcheck shell=bash
: "${work:?}"

ask() { in_netns a1 web- dig @10.96.0.10 +nocookie "$@"; }
conditions() { "$1" -n shop get serviceexport "$2" -o 'jsonpath={.status.conditions[*].reason}'; }
export_service() {
    "$1" apply -f - <<<"{apiVersion: multicluster.x-k8s.io/v1alpha1, kind: ServiceExport, metadata: {name: $2, namespace: shop}}"
}

a_service_that_exists_only_remotely_answers_by_its_clusterset_name() {
    export_service b ledger
    eventually says '^NoService Failed' conditions b ledger
    b -n shop expose deployment cart --name ledger --port 80 --target-port 8080
    b -n shop label service ledger causeway.mesh/global-
    eventually says '^Valid Exported NoConflicts$' conditions b ledger
    eventually says '^eastus2/cart' answers http://ledger.shop.svc.clusterset.local
    says '^ClusterSetIP eastus2$' a -n shop get serviceimport ledger -o 'jsonpath={.spec.type} {.status.clusters[*].cluster}'
}
scenario a_service_that_exists_only_remotely_answers_by_its_clusterset_name

exports_merge_and_the_ordinary_name_stays_local() {
    # It has no pods. Not even the label makes its ordinary name reach a Service that is merely exported.
    a -n shop create service clusterip ledger --tcp 80:8080,90:8080
    a -n shop label service ledger causeway.mesh/global=true
    export_service a ledger
    eventually says 'PortConflict$' conditions a ledger
    eventually says 'PortConflict$' conditions b ledger
    eventually says '^80 90$' a -n shop get serviceimport ledger -o 'jsonpath={.spec.ports[*].port}'
    says '^eastus2/cart' answers http://ledger.shop.svc.clusterset.local
    says '^FAILED$' answers http://ledger
    a -n shop delete serviceexport ledger
    eventually says 'NoConflicts$' conditions b ledger
}
scenario exports_merge_and_the_ordinary_name_stays_local

each_pod_of_an_exported_statefulset_answers_by_its_own_name() {
    apply a db.yaml
    apply b db.yaml
    local pod cluster
    for cluster in uksouth eastus2; do
        for pod in db-0 db-1; do
            eventually says "^$cluster/$pod$" answers "http://$pod.$cluster.db.shop.svc.clusterset.local:8080" 3
        done
    done
    says '^4$' eval 'ask +short DB.Shop.svc.ClusterSet.local | wc -l'
    says '0 1 8080 db-1.eastus2.db.shop.svc.clusterset.local.' ask +short SRV _sql._tcp.db.shop.svc.clusterset.local
    says '0 1 8080 db-0.uksouth.db.shop.svc.clusterset.local.' ask +tcp +short SRV _sql._tcp.db.shop.svc.clusterset.local
    says NXDOMAIN ask eastus2.db.shop.svc.clusterset.local
    says 'NOERROR.*ANSWER: 0' ask AAAA db.shop.svc.clusterset.local
}
scenario each_pod_of_an_exported_statefulset_answers_by_its_own_name

other_dns_is_unchanged_byte_for_byte() {
    local query='\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x04cart\x04shop\x03svc\x07cluster\x05local\0\0\x01\0\x01' protocol script
    printf '%b' "$query" >"$work/query.udp"
    printf '%b' "\0\x2d$query" >"$work/query.tcp"
    for protocol in udp tcp; do
        script="exec 3<>/dev/$protocol/10.96.0.10/53; cat $work/query.$protocol >&3; timeout 2 cat <&3 | od -An -tx1"
        # The node's own network is outside the mesh.
        on a1 bash -c "$script" >"$work/outside"
        in_netns a1 web- bash -c "$script" >"$work/inside"
        grep '12 34 85' "$work/inside"
        diff "$work/outside" "$work/inside"
    done
    # A search path makes names like this one, which only CoreDNS may answer.
    says 'cluster.local.*SOA.*ns.dns.cluster.local' ask ledger.shop.svc.clusterset.local.shop.svc.cluster.local
}
scenario other_dns_is_unchanged_byte_for_byte
