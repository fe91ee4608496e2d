cluster:
  # This cluster's name in the mesh, as given to `causeway ca issue`. Required.
  name: ""

# The other clusters. Each must list this one too.
#   - name: eastus2
#     controlAddress: 10.20.0.100    # its Service causeway-peering, as host[:port]
#     sourceAddress: 169.254.64.7    # optional: where applications see its callers come from
#     transport: auto                # or tcp, or quic
#     maxMtu: 1400                   # optional: a ceiling on what is found by probing
#     gateway: 10.20.0.101           # optional: its Service causeway-gateway, as host[:port], or a list of its shards'
#     ranges: [10.20.0.0/14]         # optional: more of its networks, for MSS clamping
peers: []

ca:
  # The kubernetes.io/tls Secret with this cluster's CA.
  existingSecret: causeway-ca

image:
  # What `make image` builds. On a real cluster, push that to your registry and name it here.
  repository: localhost/causeway
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

peering:
  # How peers reach this cluster's controller.
  service:
    type: LoadBalancer
    nodePort: null
    annotations:
      service.beta.kubernetes.io/azure-load-balancer-internal: "true"

gateway:
  # For peers whose nodes cannot reach this cluster's. It is placed as the controller is.
  enabled: false
  # Each shard has its own replicas and Service. A calling namespace keeps to half of them.
  shards: 1
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  service:
    type: LoadBalancer
    nodePort: null
    annotations:
      service.beta.kubernetes.io/azure-load-balancer-internal: "true"

network:
  # Either list replaces what is learned from the cluster.
  podRanges: []
  serviceRanges: []

policy:
  # The mesh cannot evaluate Cilium's, Calico's or admin policies, so it keeps out the pods that one could
  # restrict. With this it enrols them, and those policies no longer apply between enrolled pods.
  ignoreForeign: false

regionHealth:
  # With any, as namespace/name, Service causeway-region-health tells a global load balancer whether this region can serve them.
  services: []
  service:
    type: ClusterIP
    nodePort: null
    annotations: {}

rateLimit:
  # What PerCluster and Global rate limits are shared through. Without it each node keeps to its own share.
  redis:
    # redis://[user@]host[:port][/db], or rediss:// for TLS.
    url: ""
    # Optional: a Secret with the key `password`, and `ca.crt` unless a public CA signed its certificate.
    existingSecret: ""

cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin

startupTaint:
  # Remove the taint causeway.mesh/not-ready from each node once its proxy is ready.
  # This gives the controller the right to patch Nodes.
  remove: false

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Labels that your Prometheus selects those by.
  labels: {}
  # azmonitoring.coreos.com/v1 for Azure's managed Prometheus.
  podMonitorApiVersion: monitoring.coreos.com/v1
  # Where your copy of the runbooks is.
  runbookUrl: docs/runbooks.md

log:
  # error, warn, info or debug. `causeway log` changes it for a while, with no restart.
  level: info
  # text or json.
  format: text

control:
  replicas: 2
  certificateLifetime: 48h
  # How long canary nodes try a change of routing before the rest get it. With 0s, all get it at once.
  canaryTime: 10s
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}

proxy:
  # Threads that carry traffic. By default one for each core, up to 8.
  workers: null
  # The longest that a thread polls for a message that it expects soon, instead of sleeping. 0 turns that off.
  busyWaitMicroseconds: 50
  # Memory for data that applications have not read yet.
  bufferBudgetMiB: 256
  # How many connections one pod may make through the mesh, and how many one other node may open here.
  connectionsPerPod: 50000
  streamsPerPeer: 100000
  # A line for each connection.
  accessLog: false
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 200m, memory: 128Mi}
  # It has to run wherever an enrolled pod can.
  tolerations:
    - operator: Exists
