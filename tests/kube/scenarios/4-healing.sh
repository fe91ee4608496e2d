# shellcheck shell=bash
: "${work:?}"

chained() { on "$1" grep -q causeway-cni "/etc/cni/net.d/$2"; }
restart_cart() {
    a -n shop rollout restart deployment cart
    rolled_out a shop deployment/cart
}

a_replaced_conflist_is_chained_again() {
    start_tap
    start_load http://cart
    sed 's/244\.1\./244.2./' "$work/original.conflist" | on a2 sh -c 'cat >/etc/cni/new && mv /etc/cni/new /etc/cni/net.d/10-bridge.conflist'
    eventually chained a2 10-bridge.conflist
    restart_cart
    no_call_failed
}
scenario a_replaced_conflist_is_chained_again

flushed_rules_come_back() {
    start_load http://cart
    local damage cart place
    cart=$(a -n shop get pods -l app=cart -o json | jq -r 'first(.items[].metadata | select(.deletionTimestamp | not)).name')
    for damage in 'nft flush ruleset' 'nft flush chain inet causeway capture' 'nft delete table inet causeway' 'ip rule del pref 100'; do
        for place in a1:web- "a2:$cart"; do
            in_netns "${place%:*}" "${place#*:}" sh -c "$damage"
            eventually says 'redirect to' in_netns "${place%:*}" "${place#*:}" nft list chain inet causeway capture
            eventually says 'lookup 133' in_netns "${place%:*}" "${place#*:}" ip rule
        done
        eventually says "uksouth/$cart" answers http://cart 10
    done
    stop_load
}
scenario flushed_rules_come_back

containerd_can_restart() {
    local node
    start_load http://cart
    for node in a1 a2; do on "$node" sh -c 'xargs kill </run/containerd.pid'; done
    sleep 2
    eventually web true
    restart_cart
    no_call_failed
    eventually all_captured a
}
scenario containerd_can_restart

the_controllers_can_die_and_the_peer_go_silent() {
    start_load http://ledger.shop.svc.clusterset.local
    a -n causeway-system delete pods -l app.kubernetes.io/name=causeway-control --force
    mesh_ready a

    on a nft 'add table inet fault; add chain inet fault cut { type filter hook forward priority 0; }; add rule inet fault cut ip daddr 10.20.0.100 drop'
    a -n causeway-system rollout restart deployment causeway-control
    mesh_ready a
    eventually says 'no session with peer eastus2' a -n causeway-system logs -l app.kubernetes.io/name=causeway-control
    restart_cart
    no_call_failed
    says '^eastus2/db-0$' answers http://db-0.eastus2.db.shop.svc.clusterset.local:8080

    b -n shop delete serviceexport ledger
    on a nft delete table inet fault
    eventually says 'not found' a -n shop get serviceimport ledger
    says NXDOMAIN ask ledger.shop.svc.clusterset.local
}
scenario the_controllers_can_die_and_the_peer_go_silent

no_marker_was_seen_in_clear_through_all_that() { refuses stop_tap; }
scenario no_marker_was_seen_in_clear_through_all_that

without_its_proxy_a_node_starts_only_pods_outside_the_mesh() {
    a -n causeway-system patch daemonset causeway-proxy -p '{"spec": {"template": {"spec": {"nodeSelector": {"off": "yes"}}}}}'
    eventually says 'No resources' a -n causeway-system get pods -l app.kubernetes.io/name=causeway-proxy
    local namespace
    for namespace in shop default; do
        a -n "$namespace" run late --image localhost/busybox:test --overrides '{"spec": {"terminationGracePeriodSeconds": 1}}' -- sleep 86400
    done
    a -n default wait pod/late --for=condition=Ready --timeout=120s
    eventually says 'must not run uncaptured' a -n shop get events
    says Pending a -n shop get pod late -o 'jsonpath={.status.phase}'
    says '^FAILED$' answers http://cart

    # As after a reboot with the API server down, when a static pod is all that a kubelet can start.
    on a2 nft 'add table inet fault; add chain inet fault cut { type filter hook output priority 0; }; add rule inet fault cut tcp dport 6443 reject'
    on a2 sh -c 'cat /run/kubelet.pid /run/containerd.pid | xargs kill -KILL'
    a run static --image localhost/busybox:test --dry-run=client -o yaml -- sh -c 'echo static-pod-runs; sleep 86400' |
        on a2 sh -c 'cat >/etc/kubernetes/manifests/static.yaml'
    eventually on a2 sh -c 'grep -rq static-pod-runs /var/log/pods'
    on a2 nft delete table inet fault

    a -n causeway-system patch daemonset causeway-proxy -p '{"spec": {"template": {"spec": {"nodeSelector": {"off": null}}}}}'
    mesh_ready a
    a -n shop wait pod/late --for=condition=Ready --timeout=120s
    eventually all_captured a
    eventually says '^uksouth' answers http://cart
}
scenario without_its_proxy_a_node_starts_only_pods_outside_the_mesh
