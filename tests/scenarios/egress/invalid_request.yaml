# An invalid request changes nothing. The last valid one stays in force, also for a new leader.
settings: {services: labelled, egress: true}
steps:
  - name: The request is valid
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: It becomes an empty string
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: ""}}
  - name: The agents restart
    restart: true
