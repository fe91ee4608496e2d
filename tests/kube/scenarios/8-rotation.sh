# shellcheck shell=bash
: "${work:?}" "${here:?}" "${proxy_cpu:?}"

everywhere=(--dir "$work/pki" --context uksouth --context eastus2 --context westus)
ca() { op ca "$@"; }
pods_now() { for cluster in a b c; do "$cluster" get pods --all-namespaces -o 'jsonpath={.items[*].metadata.uid} {..restartCount}'; done; }

# The client's node, the server's, and the streams between them. For every 10, one connection is made each second.
routes=(a1:b1:400 c1:a1:200 b1:a2:100 a1:a2:200 a1:a1:100)

# streams NODE FILE ARGUMENT...: runs in the background, in that node's pod's network. It is outside the rig's
# cgroup, so without `nice` each would get as much CPU as all three clusters.
streams() {
    # shellcheck disable=SC2016
    in_netns "$1" "streams-$1" sh -c 'echo $$ >"$0.pid"; exec nice python3 "$@" >"$0" 2>&1' "$2" "$work/streams.py" "${@:3}" &
}

start_streams() {
    local route from to count ip
    for route in "${routes[@]}"; do
        IFS=: read -r from to count <<<"$route"
        ip=$("${from%?}" -n streams get service "$to" -o 'jsonpath={.spec.clusterIP}')
        eventually in_netns "$from" "streams-$from" bash -c "exec 3<>/dev/tcp/$ip/7000"
        rm -f "$work/$route"
        streams "$from" "$work/$route" load "$ip" 7000 "$count" $((count / 10))
    done
    for route in "${routes[@]}"; do eventually grep -q ready "$work/$route"; done
}

no_stream_broke() {
    local route
    for route in "${routes[@]}"; do on "${route%%:*}" sh -c "kill $(<"$work/$route.pid")"; done
    for route in "${routes[@]}"; do
        eventually grep -q errors "$work/$route"
        says '"errors": 0, "calls": [1-9]' cat "$work/$route"
    done
}

a_third_cluster_joins() {
    local cluster node
    c create namespace causeway-system
    causeway ca issue --dir "$work/pki" --cluster westus | c apply -n causeway-system -f -
    helm4 c install causeway charts/causeway -n causeway-system --set cluster.name=westus,control.replicas=1,log.format=json \
        --set peering.service.type=NodePort,peering.service.nodePort=30012 --set 'peers[0].name=uksouth,peers[0].controlAddress=10.10.0.100' \
        "${proxy_cpu[@]}"
    set_peer '}, {"name": "westus", "controlAddress": "10.10.3.11:30012"'
    mesh_ready c

    cp "$here/../streams.py" "$work/"
    for node in a1 a2 b1 c1; do sed "s/NODE/$node/g" "$here/manifests/streams.yaml" | "${node%?}" apply -f -; done
    for cluster in a b c; do
        for node in a1 a2 b1; do
            "$cluster" apply -f - <<<"{apiVersion: v1, kind: Service, spec: {selector: {node: $node}, ports: [{port: 7000}]},
                metadata: {name: $node, namespace: streams, labels: {causeway.mesh/global: 'true'}}}"
        done
        "$cluster" -n streams wait pods --all --for=condition=Ready --for=condition=causeway.mesh/Captured --timeout=120s
    done
    for node in a1 a2 b1; do streams "$node" "$work/server-$node" serve 7000; done
}
scenario a_third_cluster_joins

every_line_of_its_logs_is_json() {
    local program
    for program in 'deployment/causeway-control:controller ready' 'daemonset/causeway-proxy:in step with the controller'; do
        c -n causeway-system logs "${program%:*}" >"$work/log"
        jq -enR --arg wanted "${program#*:}" '[inputs | fromjson]
            | all((.timestamp | test("^[0-9-]+T[0-9:.]+Z$")) and (.level | IN("INFO", "WARN", "ERROR")) and (.message | type == "string"))
                and any(.message | contains($wanted))' "$work/log" || fail "${program%:*} logged $(<"$work/log")"
    done
}
scenario every_line_of_its_logs_is_json

a_root_rotation_breaks_nothing_and_waits_for_a_cluster_that_is_cut_off() {
    local before
    before=$(pods_now)
    cp "$work/pki/root.crt" "$work/old-root.crt"
    causeway ca issue --dir "$work/pki" --cluster westus --out "$work/old-ca"
    start_streams
    says 'westus is a peer of uksouth, but is not on the command line' ca rotate --dir "$work/pki" --context uksouth --context eastus2
    ca rotate "${everywhere[@]}"
    refuses cmp "$work/pki/root.crt" "$work/old-root.crt"
    a -n causeway-system get configmap causeway-roots -o 'jsonpath={.data.ca\.crt}' | cmp "$work/pki/root.crt"

    ca rotate prepare "${everywhere[@]}"
    on c1 nft 'table ip fault { chain out { type filter hook output priority 0; tcp dport 15012 reject with tcp reset; }; }'
    says 'westus: activate: 0 of 1 nodes have confirmed; waiting for c1 to hear.*gave up' ca rotate "${everywhere[@]}" --timeout 4s
    on a nft 'table ip fault { chain out { type filter hook output priority 0; ip daddr 10.10.3.10 tcp dport 6443 reject with tcp reset; }; }'
    says 'context westus: cannot be reached.*gave up' ca rotate "${everywhere[@]}" --timeout 1s
    on a nft delete table ip fault
    on c1 nft delete table ip fault
    says 'The root is rotated' ca rotate "${everywhere[@]}"
    no_stream_broke
    [[ $(pods_now) == "$before" ]]
}
scenario a_root_rotation_breaks_nothing_and_waits_for_a_cluster_that_is_cut_off

upgrades_and_a_rollback_break_nothing() {
    local node tag
    for node in a1 a2 b1; do
        for tag in 1 2 3; do on "$node" ctr -n k8s.io images tag localhost/causeway:dev "localhost/causeway:v$tag"; done
    done
    upgrade() { "$1" "$2" upgrade causeway charts/causeway -n causeway-system --reuse-values --set "$3"; }
    one_proxy_each() { eventually says "^($1 ?){$3}\$" "$2" -n causeway-system get pods -l app.kubernetes.io/name=causeway-proxy -o 'jsonpath={..spec.containers[0].image}'; }
    on a redis-server --bind 10.10.1.1 --requirepass sesame --save '' --pidfile "$work/redis.pid" >/dev/null &
    a -n causeway-system create secret generic redis --from-literal password=sesame
    start_streams
    for tag in v1 v2 v3; do
        upgrade helm4 a "image.tag=$tag,rateLimit.redis.url=redis://10.10.1.1,rateLimit.redis.existingSecret=redis"
        upgrade helm3 b "image.tag=$tag"
        mesh_ready a
        mesh_ready b
        one_proxy_each "localhost/causeway:$tag" a 2
        one_proxy_each "localhost/causeway:$tag" b 1
    done

    upgrade helm3 b image.repository=localhost/busybox,image.tag=test
    eventually says 'Error|CrashLoopBackOff' b -n causeway-system get pods -l app.kubernetes.io/name=causeway-proxy
    helm3 b rollback causeway -n causeway-system
    helm4 a rollback causeway -n causeway-system
    mesh_ready a
    mesh_ready b
    one_proxy_each localhost/causeway:v2 a 2
    one_proxy_each localhost/causeway:v3 b 1
    no_stream_broke
    eventually all_captured a
    says 'connected to Redis' a -n causeway-system logs daemonset/causeway-proxy
    on a sh -c "kill $(<"$work/redis.pid")"
    a -n causeway-system delete secret redis
}
scenario upgrades_and_a_rollback_break_nothing

the_old_root_and_a_revoked_cluster_are_refused() {
    local ip call
    ip=$(c -n streams get service a1 -o 'jsonpath={.spec.clusterIP}')
    call=(in_netns c1 streams-c1 bash -c "exec 3<>/dev/tcp/$ip/7000 && printf 'echo 1\nhello\n' >&3 && head -n 1 <&3")
    says hello "${call[@]}"
    c -n causeway-system create secret generic causeway-ca --type kubernetes.io/tls --from-file "$work/old-ca" --dry-run=client -o yaml |
        c replace -f -
    eventually refuses says hello "${call[@]}"
    eventually says 'does not come from a trusted root' a -n causeway-system logs -l app.kubernetes.io/name=causeway-control
    causeway ca issue --dir "$work/pki" --cluster westus | c replace -n causeway-system -f -
    eventually says hello "${call[@]}"

    ca renew --dir "$work/pki" --context westus
    says hello "${call[@]}"
    ca revoke --cluster westus "${everywhere[@]}"
    refuses says hello "${call[@]}"
    a delete namespace streams --wait=false
    for node in a1 a2 b1; do on "$node" sh -c "kill $(<"$work/server-$node.pid")"; done
}
scenario the_old_root_and_a_revoked_cluster_are_refused
