# A node with no zone label matches no hint.
steps:
  - name: Both zones have hints
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}]}}
  - name: n2 loses its label
    apply:
      - kind: Node
        metadata: {name: n2, labels: {topology.kubernetes.io/zone: null}}
    explain: [default/web]
