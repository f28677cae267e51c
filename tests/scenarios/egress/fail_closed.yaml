# A fail-closed Service drops its pods' outside traffic while it has no host, and always in a family that it
# lacks.
settings: {services: labelled, egress: true}
steps:
  - name: No node matches
    apply:
      - kind: Service
        metadata:
          name: web
          annotations:
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n9"}}}'
            ovn-nb-agent/egress-fail-closed: "true"
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}, {ip: "fd00:2::3"}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [default/web]
  - name: Any node will do
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
    explain: [default/web]
  - name: No node matches again, and it fails open
    apply:
      - kind: Service
        metadata:
          name: web
          annotations:
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n9"}}}'
            ovn-nb-agent/egress-fail-closed: null
    explain: [default/web]
