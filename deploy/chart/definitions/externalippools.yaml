apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: externalippools.crd.antrea.io
spec:
  group: crd.antrea.io
  scope: Cluster
  names: {kind: ExternalIPPool, plural: externalippools, singular: externalippool}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Total, type: integer, jsonPath: .status.usage.total}
        - {name: Used, type: integer, jsonPath: .status.usage.used}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [ipRanges]
              properties:
                ipRanges:
                  description: Each is a cidr, or a start and an end.
                  type: array
                  items:
                    type: object
                    oneOf: [{required: [cidr]}, {required: [start, end]}]
                    properties:
                      cidr: {type: string, format: cidr}
                      start: {type: string, oneOf: [{format: ipv4}, {format: ipv6}]}
                      end: {type: string, oneOf: [{format: ipv4}, {format: ipv6}]}
                subnetInfo:
                  description: Accepted for Antrea's sake, and not used.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nodeSelector:
                  description: The nodes that may be chosen. All, if it is empty.
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
            status:
              type: object
              properties:
                usage:
                  type: object
                  properties:
                    total: {type: integer}
                    used: {type: integer}
