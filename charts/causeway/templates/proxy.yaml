{{- $redis := (.Values.rateLimit).redis | default dict }}
# It has no rights in Kubernetes. Its token only proves its node to the controller.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "causeway.metadata" (list . "causeway-proxy") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "causeway.metadata" (list . "causeway-proxy") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: causeway-proxy}
  # For this long the old proxy stays, to fall back on.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    # The new proxy takes over from the old one, which goes only when that is ready.
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: causeway-proxy
        {{- include "causeway.labels" . | nindent 8 }}
    spec:
      serviceAccountName: causeway-proxy
      priorityClassName: {{ .Values.proxy.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      # No CNI plugin is involved in starting it, so nothing that it installs can hold it up.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson .Values.proxy.tolerations }}
      containers:
        - name: proxy
          {{- include "causeway.container" . | nindent 10 }}
          args:
            - proxy
            - --cluster={{ include "causeway.cluster" . }}
            - --node=$(NODE_NAME)
            - --controller=causeway-control.{{ .Release.Namespace }}.svc
            - --roots=/etc/causeway/roots/ca.crt
            - --token-file=/etc/causeway/token/token
            - --cni-conf-dir=/etc/cni/net.d
            - --exempt-namespace=kube-system
            - --exempt-namespace={{ .Release.Namespace }}
            - --key-dir=/run/causeway-keys
            - --ready-file=/run/causeway/ready
            {{- if hasKey .Values.proxy "busyWaitMicroseconds" }}
            - --busy-wait={{ .Values.proxy.busyWaitMicroseconds }}
            {{- end }}
            - --buffer-budget={{ .Values.proxy.bufferBudgetMiB }}
            {{- with .Values.proxy.connectionsPerPod }}
            - --connections-per-pod={{ int . }}
            {{- end }}
            {{- with .Values.proxy.streamsPerPeer }}
            - --streams-per-peer={{ int . }}
            {{- end }}
            {{- with $redis.url }}
            - {{ printf "--redis=%s" . | quote }}
            - --redis-secret=/etc/causeway/redis
            {{- end }}
            {{- range (.Values.regionHealth).services }}
            - --region-health={{ . }}
            {{- end }}
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            {{- with .Values.proxy.workers }}
            - --workers={{ . }}
            {{- end }}
            {{- if .Values.proxy.accessLog }}
            - --access-log
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Uninstalling sets this.
            - {name: CAUSEWAY_CLEAN_NODE, value: "false"}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # To enter pods' network namespaces, to set their rules, and to answer held packets.
              add: [SYS_ADMIN, NET_ADMIN, NET_RAW]
          startupProbe:
            exec: {command: [causeway, is-ready, /run/causeway/ready]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3600
          readinessProbe:
            exec: {command: [causeway, is-ready, /run/causeway/ready]}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe: {tcpSocket: {port: 15443}, periodSeconds: 20, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.proxy.resources }}
          volumeMounts:
            - {name: roots, mountPath: /etc/causeway/roots, readOnly: true}
            - {name: token, mountPath: /etc/causeway/token, readOnly: true}
            {{- if $redis.existingSecret }}
            - {name: redis, mountPath: /etc/causeway/redis, readOnly: true}
            {{- end }}
            - {name: run, mountPath: /run/causeway}
            - {name: keys, mountPath: /run/causeway-keys}
            - {name: state, mountPath: /var/lib/causeway}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-cache, mountPath: /var/lib/cni/results, readOnly: true}
            - {name: netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        {{- include "causeway.credentials" . | nindent 8 }}
        {{- with $redis.existingSecret }}
        # A missing Secret must not keep a node's proxy from starting.
        - {name: redis, secret: {secretName: {{ quote . }}, optional: true}}
        {{- end }}
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: keys, hostPath: {path: /run/causeway, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/causeway, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}}
        - {name: cni-cache, hostPath: {path: /var/lib/cni/results, type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
