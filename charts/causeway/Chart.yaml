apiVersion: v2
name: causeway
description: A sidecar-less service mesh for traffic between Kubernetes clusters
type: application
version: 0.1.0
appVersion: 0.1.0
# Older versions do not say in a token which node its pod is on.
kubeVersion: ">=1.30.0-0"
