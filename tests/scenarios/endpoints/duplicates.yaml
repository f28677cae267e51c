# An address and port that are in several slices count once, in their best condition. Addresses are compared
# parsed, and not as text.
steps:
  - name: One slice has it unready, and another spells it differently
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: "fd96::10", ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv6
        ports: [{port: 8080}]
        endpoints:
          - {addresses: ["fd00:1::3"], nodeName: n1, conditions: {ready: false}}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv6
        ports: [{port: 8080}]
        endpoints:
          - {addresses: ["fd00:1:0:0:0:0:0:3"], nodeName: n1}
  - name: The ready copy goes
    delete: ["EndpointSlice web-2"]
