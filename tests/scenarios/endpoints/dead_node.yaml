# The endpoints of a node that its peers take for dead get no new connections, unless no others are left.
steps:
  - name: There is a pod on each node
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: n2 dies
    dead: [n2]
    explain: [default/web]
  - name: The pod on n1 goes
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: n2 is back, and so is the pod
    dead: []
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
