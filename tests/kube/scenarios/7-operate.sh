# shellcheck shell=bash
: "${work:?}"

check() { op check --context uksouth --context eastus2 "$@"; }
explain() { op explain -n shop --from "$(a -n shop get pods -l app=web -o 'jsonpath={.items[0].metadata.name}')" --to "$@"; }

seven_faults_are_each_named_by_check_or_explain() {
    local link
    eventually says 'uksouth: all is well.*Controllers: 2.*eastus2 +up +0s +up .*Tcp +1500.*a2 +0.1.0 +[1-9] +ready' op status
    eventually check
    says 'calls go to uksouth \(100%\)' explain cart:80

    on a nft 'table ip fault { chain on { type filter hook forward priority 0; ip daddr 10.10.2.11 th dport 15443 drop; }; }'
    says '\[ports\] TCP 15443 to eastus2 is blocked' check
    on a nft delete table ip fault
    on a nft 'table ip fault { chain on { type filter hook output priority 0; icmp type destination-unreachable drop; }; }'
    link=$(on a ip -j route get 10.10.2.11 | jq -r '.[0].dev')
    on a ip route add 10.10.2.11 dev "$link" mtu lock 1400
    says '\[mtu\] packets of 1500 bytes to eastus2 are lost, and those of 1400 pass' check
    on a ip route delete 10.10.2.11
    on a nft delete table ip fault

    a apply -f - <<<'{apiVersion: causeway.mesh/v1alpha1, kind: AccessPolicy, metadata: {name: door, namespace: shop},
        spec: {podSelector: {matchLabels: {app: cart}}, allow: []}}'
    eventually says 'uksouth: denied: AccessPolicy door does not allow it' explain cart:80
    says '^FAILED$' answers http://cart
    a -n shop delete accesspolicy door

    b apply -f - <<<'{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: near, namespace: shop},
        spec: {podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}}'
    a -n kube-system create configmap cilium-config --from-literal kube-proxy-replacement=true
    on a2 mv /etc/cni/net.d/10-bridge.conflist /etc/cni/
    eventually says '\[cilium\].*hostNamespaceOnly.*\[cni\] new pods on node a2.*no caller in uksouth can fail over to shop/cart here.*NetworkPolicy near' check
    refuses check
    # containerd notices a file being written, but not one being moved in.
    on a2 cp /etc/cni/10-bridge.conflist /etc/cni/net.d/
    a -n kube-system delete configmap cilium-config
    b -n shop delete networkpolicy near

    # While its owner lives, nobody else can change such a table.
    in_netns a1 web- sh -c "(echo 'delete table inet causeway; add table inet causeway { flags owner; }'
        until [ -e '$work/released' ]; do sleep 0.2; done) | nft -i" &
    eventually says '\[capture\] pod shop/web-[^ ]+ is not captured' check
    eventually says 'Warning +NotCaptured' a -n shop describe pods -l app=web
    touch "$work/released"
    eventually check
}
scenario seven_faults_are_each_named_by_check_or_explain

# query PROMQL: prints how many series it gives.
query() { on a1 curl -sSf --noproxy '*' 127.0.0.1:9090/api/v1/query --data-urlencode "query=$1" | jq '.data.result | length'; }

# By the selectors and relabelings of the chart's PodMonitors. Debian's build cannot ask Kubernetes for the pods itself.
start_prometheus() {
    helm4 a template causeway charts/causeway -n causeway-system -s templates/monitoring.yaml \
        --set cluster.name=uksouth,monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.release=watch |
        a label --local -f - seen=yes -o json | jq -s '[.[] | .items[]? // .]' >"$work/monitoring.json"
    jq '.[] | select(.kind == "PrometheusRule" and .metadata.labels.release == "watch").spec' "$work/monitoring.json" >"$work/rules.json"
    a -n causeway-system get pods -o json >"$work/pods.json"
    jq --arg work "$work" --slurpfile pods "$work/pods.json" '{global: {scrape_interval: "1s", evaluation_interval: "1s"}, rule_files: ["\($work)/rules.json"],
        scrape_configs: map(select(.kind == "PodMonitor") | {job_name: .metadata.name,
            static_configs: (.spec.selector.matchLabels as $wanted | $pods[0].items
                | map(select(.metadata | (.labels | . + $wanted == .) and (.deletionTimestamp | not))
                    | {targets: [.status.podIP], labels: {__meta_kubernetes_pod_ip: .status.podIP, __meta_kubernetes_pod_node_name: .spec.nodeName}})),
            relabel_configs: .spec.podMetricsEndpoints[0].relabelings | map(with_entries(.key |= sub("L"; "_l")))})}' \
        "$work/monitoring.json" >"$work/prometheus.json"
    # shellcheck disable=SC2016
    on a1 sh -c 'echo $$ >"$0/prometheus.pid"; exec prometheus --config.file "$0/prometheus.json" --storage.tsdb.path "$0/series" \
        --web.listen-address 127.0.0.1:9090' "$work" &
}

prometheus_and_events_show_a_drill() {
    local expression count=0
    start_prometheus
    a apply -f - <<<"{apiVersion: v1, kind: List, items: [
        {apiVersion: v1, kind: Service, metadata: {name: front, namespace: shop}, spec: {selector: {app: cart}, ports: [{port: 80, targetPort: http, appProtocol: http}]}},
        {apiVersion: causeway.mesh/v1alpha1, kind: TrafficPolicy, metadata: {name: front, namespace: shop},
            spec: {targetRefs: [{kind: Service, name: front}], rateLimit: {requestsPerSecond: 1}}}]}"
    eventually says '^uksouth' answers http://cart
    start_load http://cart
    op drill start -n shop --service cart --region uksouth --duration 5m --detach
    cart_is eastus2
    eventually says '^4$' query 'up == 1'
    eventually says 'FAILED uksouth' answers http://front 5
    # shellcheck disable=SC2016
    while read -r expression; do
        eventually says '^[1-9]' query "$expression"
        count=$((count + 1))
    done < <(jq -r '.[] | select(.kind == "ConfigMap").data["causeway.json"] | fromjson | .panels[].targets[].expr
        | gsub("\\$cluster"; "uksouth") | gsub("\\$service"; "shop/.*") | gsub("\\$__rate_interval"; "1m")' "$work/monitoring.json")
    ((count > 10))
    eventually says '^1$' query 'ALERTS{alertname="CausewayFailedOver", mesh_cluster="uksouth", service="shop/cart", region="eastus2"}'
    says 'shop/cart +eastus2 +[1-9]' op top -n shop --interval 500ms
    says '[^0-9]0 of [1-9][0-9]* calls failed..Recovery took [0-9]+ ms' op drill stop
    cart_is uksouth
    no_call_failed
    for expression in 'Drill.*loss of region uksouth' 'FailedOver.*on node a1' FailedBack; do
        eventually says "$expression" a -n shop describe service cart
    done
    on a1 xargs kill <"$work/prometheus.pid"
    a -n shop delete trafficpolicy/front service/front
}
scenario prometheus_and_events_show_a_drill

# Pod near shares web's zone, and the other pods of cart are in the next.
a_drill_of_a_zone_keeps_calls_in_the_region() {
    a -n shop run near --image localhost/busybox:test --labels app=cart --overrides '{"spec": {"nodeName": "a1", "terminationGracePeriodSeconds": 1}}' \
        -- sh -c 'echo near MARKER >/tmp/index.html; httpd -p 8080 -h /tmp; exec sleep 86400'
    a -n shop expose deployment cart --name zoned --port 80 --target-port 8080
    eventually says '^near$' answers http://zoned 20
    says 'zone uksouth-3.* matches no enrolled endpoint' op drill start -n shop --service zoned --zone uksouth-3 --duration 5m --detach
    says 'zone uksouth-1.*Endpoints taken: 1\.' op drill start -n shop --service zoned --zone uksouth-1 --duration 5m --detach
    says '^(uksouth/cart-[^ ]+ ?)+$' answers http://zoned 20
    says '[^0-9]0 of 20 calls failed..Recovery took [0-9]+ ms' op drill stop
}
scenario a_drill_of_a_zone_keeps_calls_in_the_region

an_ejection_is_an_event_on_the_service() {
    local uid events=(a -n shop get events --field-selector 'source=causeway,reason=Ejected,involvedObject.name=brittle')
    uid=$(a -n shop get pod near -o 'jsonpath={.metadata.uid}')
    a -n shop expose deployment cart --name brittle --port 80 --target-port 8080
    eventually says '^near$' answers http://brittle 20
    says 'No resources' "${events[@]}"
    from a near 'killall httpd'
    says '^(uksouth/cart-[^ ]+ ?)+$' answers http://brittle 20
    eventually says "Warning +Ejected +service/brittle +on node a1, ejected port 8080 of pod $uid .*\(near\)" "${events[@]}"
    a -n shop delete service/zoned service/brittle pod/near
}
scenario an_ejection_is_an_event_on_the_service
