# An EgressService beats the annotation.
settings: {services: labelled, egress: true}
steps:
  - name: The annotation asks for n1
    apply:
      - kind: Service
        metadata:
          name: web
          annotations:
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n1"}}}'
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
  - name: A resource asks for n2
    apply:
      - kind: EgressService
        metadata: {name: web}
        spec: {nodeSelector: {matchLabels: {kubernetes.io/hostname: n2}}}
  - name: The resource is deleted
    delete: ["EgressService web"]
