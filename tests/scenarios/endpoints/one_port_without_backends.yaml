# A router's TCP reset gets through only with skip_snat, so the port with no backend has a row of its own.
steps:
  - name: The slice has one of two ports
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{name: http, port: 80}, {name: admin, port: 81}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{name: http, port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
