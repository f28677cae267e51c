# Hints for a node beat those for its zone.
steps:
  - name: Only n1 is named as a node
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}], forNodes: [{name: n1}]}}
          - {addresses: [10.244.1.4], nodeName: n1, hints: {forZones: [{name: a}], forNodes: [{name: n9}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}], forNodes: [{name: n9}]}}
    explain: [default/web]
