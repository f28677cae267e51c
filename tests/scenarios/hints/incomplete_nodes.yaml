# Hints for nodes apply only if every ready endpoint has one. Otherwise those for zones do, if all have those.
steps:
  - name: One endpoint names no node, but all name a zone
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
          - {addresses: [10.244.1.4], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}], forNodes: [{name: n2}]}}
  - name: None names a zone
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forNodes: [{name: n1}]}}
          - {addresses: [10.244.1.4], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forNodes: [{name: n2}]}}
    explain: [default/web]
