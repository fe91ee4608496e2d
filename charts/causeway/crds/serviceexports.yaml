# Generated from control/src/mcs/api.rs.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceexports.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  names:
    kind: ServiceExport
    plural: serviceexports
    shortNames:
    - svcex
    - svcexport
    singular: serviceexport
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Conflict")].reason
      name: Conflict
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Exports the Service of the same name to the other clusters.
        properties:
          spec:
            properties:
              exportedAnnotations:
                additionalProperties:
                  type: string
                description: Annotations to put on the ServiceImport.
                type: object
              exportedLabels:
                additionalProperties:
                  type: string
                description: Labels to put on the ServiceImport.
                type: object
            type: object
          status:
            nullable: true
            properties:
              conditions:
                description: Valid, Ready and Conflict.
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
        title: ServiceExport
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Conflict")].reason
      name: Conflict
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: Exports the Service of the same name to the other clusters.
        properties:
          spec:
            properties:
              exportedAnnotations:
                additionalProperties:
                  type: string
                description: Annotations to put on the ServiceImport.
                type: object
              exportedLabels:
                additionalProperties:
                  type: string
                description: Labels to put on the ServiceImport.
                type: object
            type: object
          status:
            nullable: true
            properties:
              conditions:
                description: Valid, Ready and Conflict.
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
        title: ServiceExport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
