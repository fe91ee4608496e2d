# A pod on each node, named after it, and Services that choose among them in different ways.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: shop}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      terminationGracePeriodSeconds: 4
      containers:
        - name: server
          image: localhost/busybox:test
          command: [sh, -c, 'echo "$NODE MARKER" >/tmp/index.html; trap exit TERM; httpd -p 8080 -h /tmp; sleep 86400 & wait']
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
---
apiVersion: v1
kind: Service
metadata: {name: plain, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: sticky, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}], sessionAffinity: ClientIP}
---
apiVersion: v1
kind: Service
metadata: {name: local, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}], internalTrafficPolicy: Local}
---
apiVersion: v1
kind: Service
metadata: {name: zonal, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}], trafficDistribution: PreferSameZone}
---
apiVersion: v1
kind: Service
metadata: {name: nodal, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}], trafficDistribution: PreferSameNode}
---
apiVersion: v1
kind: Service
metadata: {name: headless, namespace: shop}
spec: {selector: {app: agent}, ports: [{port: 80, targetPort: 8080}], clusterIP: None}
