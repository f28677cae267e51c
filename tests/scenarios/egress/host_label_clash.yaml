# a-b/c and a/b-c would give their hosts the same label. The older keeps it, and the younger's ends in a digest.
settings: {services: labelled, egress: true}
steps:
  - name: a-b/c gets n1
    apply:
      - kind: Service
        metadata: {namespace: a-b, name: c, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {namespace: a-b, name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.11}]}
  - name: a/b-c gets n2
    apply:
      - kind: Service
        metadata: {namespace: a, name: b-c, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.12, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.2}]}}
      - kind: Pod
        metadata: {namespace: a, name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.12}]}
