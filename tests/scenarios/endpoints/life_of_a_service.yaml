# The simplest Service is one row, on every switch and gateway router.
steps:
  - name: It is created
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
    explain: [default/web]
  - name: A second pod becomes ready
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: The agents restart
    restart: true
  - name: It is deleted
    delete: ["Service web"]
