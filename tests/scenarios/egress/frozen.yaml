# A frozen egress service keeps its pods from a younger one, but not the address of a pod that is gone.
settings: {services: labelled, egress: true}
steps:
  - name: An egress service has two pods, and a younger one selects them too
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Service
        metadata: {name: younger, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.2}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: Pod
        metadata: {name: web-b, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.4}]}
  - name: It is replaced by an invalid request, without the record of the last valid one
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{", ovn-nb-agent/egress-last-good: null}}
  - name: A pod goes
    delete: [Pod web-b]
