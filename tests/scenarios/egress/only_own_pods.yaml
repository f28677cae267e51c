# Tenants write slices, so an endpoint is steered only if a Pod of the namespace has its address.
settings: {services: labelled, egress: true}
steps:
  - name: The slice also lists a Pod of another namespace, and an address of no Pod
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: Pod
        metadata: {namespace: shop, name: cart}
        spec: {nodeName: n1}
        status: {podIPs: [{ip: 10.244.1.9}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
          - {addresses: [10.244.1.9], nodeName: n1}
          - {addresses: [10.244.2.9], nodeName: n2}
  - name: A Pod of its own namespace, which it does not select, gets that free address
    apply:
      - kind: Pod
        metadata: {name: job}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.9}]}
