# Where ovnkube's own egress services are on, the agent has only those of the Services that it is given.
settings: {services: labelled, egress: true, egressBesideOvnkube: true}
steps:
  - name: ovnkube has elected n2
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EgressService
        metadata: {name: web}
        status: {host: n2}
      - kind: Node
        metadata: {name: n2, labels: {egress-service.k8s.ovn.org/default-web: ""}}
      - kind: Pod
        metadata: {namespace: default, name: web-1, labels: {app: web}}
        spec: {nodeName: n1}
        status: {phase: Running, podIPs: [{ip: 10.244.1.3}]}
  - name: A hand-over begins, and the agent serves the egress too, from the same host
    apply:
      - kind: Service
        metadata: {name: web, labels: {ovn-nb-agent/hand-over-phase: Preparing}}
  - name: ovnkube loses sight of the Service, and removes its host and its label, and the agent puts neither back
    apply:
      - kind: Service
        metadata:
          name: web
          labels: {ovn-nb-agent/hand-over-phase: null, service.kubernetes.io/service-proxy-name: ovn-nb-agent}
      - kind: EgressService
        metadata: {name: web}
        status: {host: ""}
      - kind: Node
        metadata: {name: n2, labels: {egress-service.k8s.ovn.org/default-web: null}}
  - name: ovnkube has the Service again, and has elected the same host
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: null}}
      - kind: EgressService
        metadata: {name: web}
        status: {host: n2}
