# One Service serves each address and port. An ingress IP beats an external IP, whichever is older.
steps:
  - name: A Service has an external IP
    apply:
      - kind: Service
        metadata: {name: old}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 80}], externalIPs: [198.51.100.1]}
      - kind: EndpointSlice
        metadata: {name: old-1, labels: {kubernetes.io/service-name: old}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: Another gets it as its ingress IP
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: ["198.51.100.1:80"]
  - name: That one is deleted
    delete: ["Service web"]
