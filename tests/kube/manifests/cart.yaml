apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: cart}}
  template:
    metadata: {labels: {app: cart}}
    spec:
      # Away from web, so that its calls cross the router.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [a1]}]}]
      terminationGracePeriodSeconds: 4
      containers:
        - name: server
          image: localhost/busybox:test
          command: [sh, -c, 'echo "CLUSTER/$HOSTNAME MARKER" >/tmp/index.html; trap exit TERM; httpd -p 8080 -h /tmp; sleep 86400 & wait']
          ports: [{name: http, containerPort: 8080}]
          lifecycle: {preStop: {sleep: {seconds: 2}}}
          readinessProbe: {httpGet: {port: http}, periodSeconds: 1, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: http}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: cart, namespace: shop}
spec:
  selector: {app: cart}
  ports: [{name: web, port: 80, targetPort: http}]
