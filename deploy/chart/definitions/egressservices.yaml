apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressservices.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: EgressService, plural: egressservices, singular: egressservice}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Host, type: string, jsonPath: .status.host}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                sourceIPBy:
                  description: Whether traffic leaves with the ingress IP, or from each pod's own node.
                  type: string
                  enum: [LoadBalancerIP, Network]
                network:
                  description: The routing table for the traffic, from the operator's list.
                  type: string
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
                host: {type: string}
