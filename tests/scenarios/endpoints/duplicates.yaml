# An address and port that are in several slices count once, in their best condition. Addresses are compared
# parsed, and not as text.
steps:
  - name: Two slices have it ready, and spell it differently
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: "fd96::10", ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv6
        ports: [{port: 8080}]
        endpoints:
          - {addresses: ["fd00:1::3"], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv6
        ports: [{port: 8080}]
        endpoints:
          - {addresses: ["fd00:1:0:0:0:0:0:3"], nodeName: n1}
  - name: Only the second has it ready
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints: [{addresses: ["fd00:1::3"], nodeName: n1, conditions: {ready: false}}]
  - name: Only the first has it ready
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints: [{addresses: ["fd00:1::3"], nodeName: n1}]
      - kind: EndpointSlice
        metadata: {name: web-2}
        endpoints: [{addresses: ["fd00:1:0:0:0:0:0:3"], nodeName: n1, conditions: {ready: false}}]
  - name: The ready copy goes
    delete: ["EndpointSlice web-1"]
