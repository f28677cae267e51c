# A Service is never put on the default network for want of its own.
steps:
  - name: The namespace has no NetworkAttachmentDefinition
    apply:
      - kind: Namespace
        metadata: {name: red, labels: {k8s.ovn.org/primary-user-defined-network: ""}}
      - kind: Service
        metadata: {namespace: red, name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {namespace: red, name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [red/web]
