# With interconnect each node has an NB of its own, which has only that node's rows.
cluster: {interconnect: true}
steps:
  - name: A Local Service has a pod on each node
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          externalTrafficPolicy: Local
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [default/web]
  - name: The pod on n1 goes
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
