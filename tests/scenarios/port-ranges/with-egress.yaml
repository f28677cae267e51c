# The replies to a virtual machine's own connections come to its whole address, so the host must see those ports.
settings: {egress: true}
steps:
  - name: A whole address is steered
    apply:
      - kind: Pod
        metadata: {name: p}
        spec: {nodeName: n1}
        status: {phase: Running, podIP: 10.244.1.3}
      - kind: Service
        metadata: {name: vm, annotations: {ovn-nb-agent/ports: all}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer, externalTrafficPolicy: Local}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: vm-1, labels: {kubernetes.io/service-name: vm}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: With egress the host translates, except at the target port
    apply:
      - kind: Service
        metadata: {name: vm, annotations: {k8s.ovn.org/egress-service: "{}"}}
