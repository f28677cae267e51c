# A host stays while it is a candidate. It yields when it is drained, dies or is no longer Ready.
settings: {services: labelled, egress: true}
cluster: {nodes: 3}
steps:
  - name: n1 is elected
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n3}
        status: {podIPs: [{ip: 10.244.3.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.3.3], nodeName: n3}
  - name: n1 is cordoned, and stays the host
    apply:
      - kind: Node
        metadata: {name: n1}
        spec: {unschedulable: true}
  - name: n1 is drained
    apply:
      - kind: Node
        metadata: {name: n1, labels: {ovn-nb-agent/drained: ""}}
  - name: n2 dies
    dead: [n2]
    explain: [default/web]
  - name: n1 and n2 are back, and n3 stays the host
    dead: []
    apply:
      - kind: Node
        metadata: {name: n1}
        spec: {unschedulable: false}
  - name: n3 is not Ready
    apply:
      - kind: Node
        metadata: {name: n3}
        status: {conditions: [{type: Ready, status: "False"}]}
