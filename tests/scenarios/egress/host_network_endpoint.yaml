# A host-network endpoint has its node's address, so it is never steered, and it needs no host.
settings: {services: labelled, egress: true}
steps:
  - name: Its only endpoint is on the host network
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2, hostNetwork: true}
        status: {podIPs: [{ip: 172.18.0.2}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [172.18.0.2], nodeName: n2}
    explain: [default/web]
  - name: A pod on the pod network joins it
    apply:
      - kind: Pod
        metadata: {name: web-b, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
