# Only the listed destinations are steered.
settings: {egress: true}
steps:
  - name: A quarter of all addresses
    apply:
      - kind: Pod
        metadata: {name: p}
        spec: {nodeName: n1}
        status: {phase: Running, podIP: 10.244.1.3}
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}", ovn-nb-agent/egress-only: 192.0.0.0/2}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: An exception wins
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/egress-except: 203.0.113.0/24}}
  - name: An empty list is invalid, and the last valid request stays
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/egress-only: ""}}
