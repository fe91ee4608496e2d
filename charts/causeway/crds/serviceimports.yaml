# Generated from control/src/mcs/api.rs.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceimports.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  names:
    kind: ServiceImport
    plural: serviceimports
    shortNames:
    - svcim
    - svcimport
    singular: serviceimport
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.ips
      name: IP
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A Service that one or more clusters export. The controller writes these.
        properties:
          spec:
            description: The fields that a ServiceImport has in common with a Service.
            properties:
              internalTrafficPolicy:
                nullable: true
                type: string
              ipFamilies:
                items:
                  type: string
                type: array
              ips:
                description: Its address in this cluster's enrolled pods.
                items:
                  type: string
                type: array
              ports:
                items:
                  properties:
                    appProtocol:
                      nullable: true
                      type: string
                    name:
                      type: string
                    port:
                      format: int32
                      type: integer
                    protocol:
                      nullable: true
                      type: string
                  required:
                  - port
                  type: object
                type: array
              sessionAffinity:
                nullable: true
                type: string
              sessionAffinityConfig:
                nullable: true
                properties:
                  clientIP:
                    nullable: true
                    properties:
                      timeoutSeconds:
                        format: int32
                        nullable: true
                        type: integer
                    type: object
                type: object
              trafficDistribution:
                nullable: true
                type: string
              type:
                enum:
                - ClusterSetIP
                - Headless
                type: string
            required:
            - ports
            - type
            type: object
          status:
            nullable: true
            properties:
              clusters:
                description: The clusters that export it to this one.
                items:
                  properties:
                    cluster:
                      type: string
                  required:
                  - cluster
                  type: object
                type: array
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      nullable: true
                      type: string
                    message:
                      default: ""
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      default: ""
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
            type: object
        required:
        - spec
        title: ServiceImport
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.ips
      name: IP
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A Service that one or more clusters export. The controller writes these.
        properties:
          spec:
            description: The fields that a ServiceImport has in common with a Service.
            properties:
              internalTrafficPolicy:
                nullable: true
                type: string
              ipFamilies:
                items:
                  type: string
                type: array
              ips:
                description: Its address in this cluster's enrolled pods.
                items:
                  type: string
                type: array
              ports:
                items:
                  properties:
                    appProtocol:
                      nullable: true
                      type: string
                    name:
                      type: string
                    port:
                      format: int32
                      type: integer
                    protocol:
                      nullable: true
                      type: string
                  required:
                  - port
                  type: object
                type: array
              sessionAffinity:
                nullable: true
                type: string
              sessionAffinityConfig:
                nullable: true
                properties:
                  clientIP:
                    nullable: true
                    properties:
                      timeoutSeconds:
                        format: int32
                        nullable: true
                        type: integer
                    type: object
                type: object
              trafficDistribution:
                nullable: true
                type: string
              type:
                enum:
                - ClusterSetIP
                - Headless
                type: string
            required:
            - ports
            - type
            type: object
          status:
            nullable: true
            properties:
              clusters:
                description: The clusters that export it to this one.
                items:
                  properties:
                    cluster:
                      type: string
                  required:
                  - cluster
                  type: object
                type: array
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      nullable: true
                      type: string
                    message:
                      default: ""
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      default: ""
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
            type: object
        required:
        - spec
        title: ServiceImport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
