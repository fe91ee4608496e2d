# shellcheck shell=bash
: "${work:?}" "${here:?}"

# blocks: the name of each of the manual's blocks of commands or YAML, as PAGE:NUMBER.
blocks() { awk 'FNR == 1 { n = 0 } /^```(sh|yaml)/ { print FILENAME ":" ++n }' README.md docs/*.md | sed 's|^docs/||; s|\.md:|:|'; }

block() {
    local page=docs/${1%:*}.md
    [[ $1 != README:* ]] || page=README.md
    echo "$1" >>"$work/followed"
    awk -v wanted="${1#*:}" '/^```/ { inside = /sh|yaml/ && ++n == wanted; next } inside' "$page"
}

# as_reader SCRIPT: in a folder of its own, with uksouth as the current context.
as_reader() { on a env -C "$work/reader" "KUBECONFIG=$work/reader/kubeconfig" bash -euxo pipefail -c "PATH=$work:\$PATH; $1" </dev/null; }
follow() { for name; do as_reader "$(block "$name")"; done; }

accepted() {
    block "$1" | a apply -f -
    block "$1" | a wait --for=condition=Accepted -f -
    block "$1" | a delete -f -
}

the_manual_installs_a_mesh() {
    local cluster
    mkdir -p "$work/reader/spare"
    ln -s "$PWD/charts" "$work/reader/"
    cp "$work/contexts" "$work/reader/kubeconfig"
    for cluster in a b; do
        "$cluster" delete namespace causeway-system --wait=false
        "$cluster" delete services,serviceexports --all-namespaces --field-selector metadata.name!=cart,metadata.namespace!=kube-system,metadata.namespace!=default
        "$cluster" label namespace shop causeway.mesh/inbound- causeway.mesh/enabled-
    done
    a -n shop delete ciliumnetworkpolicy strict
    says 'where Causeway is not installed.*where Causeway is not installed' follow install-aks:2
    says 'shop is not enrolled. If it were:.Pods captured.*cart-' op check --enrol shop
    for cluster in a b; do "$cluster" wait --for=delete namespace/causeway-system --timeout=120s; done

    follow README:2
    as_reader "cd spare; $(block install-aks:3 | grep -v '^make')"
    as_reader "kubectl config use-context eastus2
        $(block install-aks:4 | sed 's/uksouth/OTHER/; s/eastus2/uksouth/; s/OTHER/eastus2/; s/10\.20\./10.10./; s/YOUR_REGISTRY/localhost/')
        kubectl config use-context uksouth"
    a -n causeway-system patch service causeway-peering --subresource status -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.100"}]}}}'
    b -n causeway-system patch service causeway-peering --subresource status -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.20.0.100"}]}}}'
    says 'load-balancer-ipv4": "10.20.0.100' helm4 b template causeway charts/causeway --set cluster.name=eastus2 -f - < <(block install-aks:5)
    mesh_ready a
    mesh_ready b
    eventually op status --context uksouth --context eastus2
    follow install-aks:6
}
scenario the_manual_installs_a_mesh

# azure SCRIPT: what its az commands ask a mock of Azure to create, by IDs that begin at the resource group.
azure() {
    on a unshare --net env "HOME=$HOME" "PATH=$PATH:/usr/sbin" python3 "$here/resource_manager.py" "$1" |
        sed -E 's#/subscriptions/[0-]+/resourceGroups/|/providers/Microsoft.Network##g'
}

the_azure_cli_peers_the_networks_and_opens_the_ports() {
    # shellcheck disable=SC2016
    azure 'vnet() { echo "/subscriptions/$SUBSCRIPTION/resourceGroups/$1/providers/Microsoft.Network/virtualNetworks/$1"; }
        UKSOUTH_VNET_ID=$(vnet uksouth) EASTUS2_VNET_ID=$(vnet eastus2)
        '"$(block install-aks:1)" >"$work/peerings.json"
    diff - <(jq -r 'to_entries[] | "\(.key) \(.value | "\(.remoteVirtualNetwork.id) \(.allowVirtualNetworkAccess)")"' "$work/peerings.json") <<END
uksouth/virtualNetworks/uksouth/virtualNetworkPeerings/to-eastus2 eastus2/virtualNetworks/eastus2 true
eastus2/virtualNetworks/eastus2/virtualNetworkPeerings/to-uksouth uksouth/virtualNetworks/uksouth true
END

    azure "$(op check --context uksouth --context eastus2 --print-nsg | sed 's/^# With GROUP and NSG .* of \(.*\):$/GROUP=\1 NSG=nodes/')" >"$work/nsg.json"
    diff - <(jq -r 'to_entries[] | [.key, (.value | .priority, .direction, .access, .protocol,
        (.destinationPortRanges[]? // .destinationPortRange), (.sourceAddressPrefixes[]? // .sourceAddressPrefix))] | join(" ")' "$work/nsg.json") <<END
uksouth/networkSecurityGroups/nodes/securityRules/causeway-tcp 1000 Inbound Allow Tcp 15012 15443 10.10.2.0/24
uksouth/networkSecurityGroups/nodes/securityRules/causeway-quic 1001 Inbound Allow Udp 15443 10.10.2.0/24
eastus2/networkSecurityGroups/nodes/securityRules/causeway-tcp 1000 Inbound Allow Tcp 15012 15443 10.10.1.0/24
eastus2/networkSecurityGroups/nodes/securityRules/causeway-quic 1001 Inbound Allow Udp 15443 10.10.1.0/24
END
}
scenario the_azure_cli_peers_the_networks_and_opens_the_ports

# issue FOLDER: in cert-manager's place, makes the Secret's files for the Certificate on standard input.
issue() {
    local request
    request=$(jq -r '.spec | ["-newkey", {ECDSA: "ec"}[.privateKey.algorithm], "-pkeyopt", "ec_paramgen_curve:P-\(.privateKey.size)",
        "-days", (.duration | rtrimstr("h") | tonumber / 24),
        "-subj", (.subject.organizationalUnits | map("/OU=\(.)") | add) + "/CN=\(.commonName)",
        "-addext", "basicConstraints=critical,CA:\(.isCA // false)",
        "-addext", "subjectAltName=\(.uris | map("URI:\(.)") | join(","))",
        "-addext", "keyUsage=critical,\(.usages | map({"cert sign": "keyCertSign", "crl sign": "cRLSign"}[.]) | join(","))"] | @sh')
    as_reader "mkdir -p $1/{ca,manifests,tokens}; cp pki/root.crt $1/ca/ca.crt; echo unknown >$1/tokens/node
        openssl req -x509 -nodes -CA pki/root.crt -CAkey pki/root.key -keyout $1/ca/tls.key -out $1/ca/tls.crt $request"
}

cert_managers_schema_takes_the_certificate_and_the_controller_takes_what_it_describes() {
    PYTHONPATH=~/.cache/causeway/schemas python3 "$here/foreign_crds.py" >"$work/crds.json"
    a create -f "$work/crds.json"
    a wait --for=condition=Established -f "$work/crds.json"
    says 'unknown field "spec.isCa"' a create -f - < <(block install-aks:7 | sed s/isCA/isCa/)
    says 'Unsupported value: "certSign"' a create -f - < <(block install-aks:7 | sed 's/cert sign/certSign/')
    block install-aks:7 | a apply -f - -o json >"$work/certificate.json"
    says "--ca-secret=$(jq -r .spec.secretName "$work/certificate.json")\"" \
        a -n "$(jq -r .metadata.namespace "$work/certificate.json")" get deployment causeway-control -o 'jsonpath={..args}'
    issue issued <"$work/certificate.json"
    eventually says 'controller ready' as_reader "cd issued; unshare --net timeout 2 $(block folder:1)"
}
scenario cert_managers_schema_takes_the_certificate_and_the_controller_takes_what_it_describes

the_prometheus_operators_schemas_take_the_monitors_and_the_rules() {
    local name selector
    follow monitoring:1
    helm4 a get manifest causeway -n causeway-system | a apply --dry-run=server --validate=strict -f - >/dev/null
    for name in causeway-control causeway-proxy; do
        selector=$(a -n causeway-system get podmonitor "$name" -o json | jq -r '.spec.selector.matchLabels | to_entries | map("\(.key)=\(.value)") | join(",")')
        says "^(pod/$name-[a-z0-9-]+.?)+\$" a -n causeway-system get pods -l "$selector" -o name
    done
    a -n causeway-system get prometheusrule causeway -o 'jsonpath={.spec}' >"$work/stored-rules.json"
    says "SUCCESS: $(grep -c -- '- alert:' charts/causeway/files/alerts.yaml) rules" promtool check rules "$work/stored-rules.json"
    says '^configmap/causeway-dashboard$' a -n causeway-system get configmaps -l grafana_dashboard=1 -o name
}
scenario the_prometheus_operators_schemas_take_the_monitors_and_the_rules

# plan SCRIPT: prints the targets that its make and cargo commands would build, and builds nothing.
# shellcheck disable=SC2317
plan() (
    set -e
    # Cargo's only dry run is unstable.
    cargo() {
        RUSTC_BOOTSTRAP=1 command cargo "$1" -Z unstable-options --unit-graph "${@:2}" |
            jq -er '.units[.roots[]].target | "\(.kind[0]):\(.name)"'
    }
    make() {
        local recipe line
        recipe=$(command make --dry-run --no-print-directory "$@")
        # shellcheck disable=SC2162
        while read line; do
            case $line in
            scripts/* | tests/*) test -x "${line%% *}" ;;
            *cargo\ *) eval "$line" ;;
            esac
        done <<<"$recipe"
    }
    eval "$1"
)

# The names that `cargo test -- --list` would give, if the lab's tests were built.
lab_tests() { awk '/^#\[test\]/ { getline; print FILENAME "::" $2 }' tests/lab/*.rs | sed 's|tests/lab/||; s|\.rs::|::|; s|(.*||'; }

the_commands_that_test_and_measure_name_what_exists() {
    local name
    for name in README:1 lab:2 performance:1; do plan "$(block "$name")" >"$work/$name"; done
    says 'bin:causeway.*test:lab' cat "$work/README:1"
    says '^test:lab$' cat "$work/lab:2"
    says "$(block lab:2 | awk '{print $NF}')" lab_tests
    says 'bench:peers' cat "$work/performance:1"
    for name in $(block performance:1 | grep -oP '\w+(?==)'); do grep -rq "\"$name\"" benches || fail "no benchmark reads $name"; done
}
scenario the_commands_that_test_and_measure_name_what_exists

the_manuals_commands_and_manifests_work() {
    local name
    a -n shop run client --image localhost/busybox:test --grace-period 1 -- sleep 3600
    a -n shop wait pod client --for=condition=causeway.mesh/Captured
    follow operating:{1,2,3,4} monitoring:2 failover:2 policy:2
    as_reader 'causeway restore eastus2 --service shop/cart'

    block http:1 | sed '1i spec:' | sed '2,$s/^/  /' | a -n shop patch service cart --type merge --patch-file /dev/stdin
    block failover:1 | a apply -f -
    follow safe-changes:1
    for name in failover:3 policy:1 rate-limits:1; do accepted "$name"; done
    block multicluster:1 | a apply -f -
    a -n shop create service clusterip cart-v2 --tcp 80
    block routes:1 | a apply -f -
    route_says cart '^causeway.mesh/controller Accepted ResolvedRefs'
    a -n shop create ingress front --rule /=cart:80
    block http:2 | a -n shop patch ingress front --patch-file /dev/stdin

    block tenants:1 | a apply -f -
    home_is a Serving
    ln -s /bin/true "$work/reader/replica-has-caught-up"
    follow tenants:{2,3}

    as_reader "cd spare; $(block certificates:1 | tail -n +2)
        $(block rotation:2)" >/dev/null
    as_reader "cp pki/root.crt ca.crt; cp pki/root.key .
        $(block rotation:1 | sed '/revoke/i causeway ca issue --dir pki --cluster westus --out westus')"
    says 'CaChanged' a -n causeway-system get events
    c create namespace causeway-system --dry-run=client -o yaml | c apply -f -
    c -n causeway-system delete secret causeway-ca --ignore-not-found
    as_reader "kubectl config use-context westus; $(block rotation:3); kubectl config use-context uksouth"

    as_reader "mkdir spare/manifests spare/tokens; cd spare; echo unknown >token; $(block folder:2)"
    says 'controller ready' as_reader "cd spare; unshare --net timeout 3 $(block folder:1)"
    for name in folder:3 folder:4; do
        says 'no session with the controller' as_reader "cd spare; unshare --net --mount sh -c '
            mount -t tmpfs none /var/lib; mount -t tmpfs none /run; timeout 1 $(block "$name")'"
    done

    follow long-link:1 rate-limits:2 region-health:1 upgrades:1
    follow install-aks:8
    says 'No resources' a get podmonitors,prometheusrules --all-namespaces
    env "PATH=$work:$PATH" bash -euc "$(block lab:1)"

    diff <(blocks | sort) <(sort -u "$work/followed")
}
scenario the_manuals_commands_and_manifests_work
