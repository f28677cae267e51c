# A gateway router has its node's address, so it reaches a host-network endpoint there under the host
# masquerade address.
steps:
  - name: The endpoints are n1 itself and a pod
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [172.18.0.1], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [default/web]
