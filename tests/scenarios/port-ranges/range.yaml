# A range is a VIP without a port, and a pair of ACLs that closes the other ports.
steps:
  - name: A range beside a port
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: udp/10000-20000}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [198.51.100.1:15000]
  - name: Source ranges cover the range too
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], loadBalancerSourceRanges: [128.0.0.0/1]}
  - name: A range never leads to a node's address
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [172.18.0.1], nodeName: n1}
    explain: [198.51.100.1:15000]
  - name: Without the annotation it all goes
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: null}}
