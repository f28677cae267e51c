# An address of an IPAddressPool is announced only once an L2Advertisement covers it.
settings: {services: labelled, metallb: true}
steps:
  - name: A Service gets an address
    apply:
      - kind: IPAddressPool
        metadata: {namespace: metallb-system, name: lan}
        spec: {addresses: [172.18.1.1-172.18.1.9]}
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: The pool is advertised
    apply:
      - kind: L2Advertisement
        metadata: {namespace: metallb-system, name: all}
        spec: {}
    explain: [default/web]
