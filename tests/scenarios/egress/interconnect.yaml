# A pod whose host is in another zone is rerouted to the host's transit switch address. The host's zone
# reroutes others' pods to its management address. A zone with neither has no policy.
settings: {services: labelled, egress: true}
cluster: {interconnect: true, nodes: 3}
steps:
  - name: The pod is on n1, and the host is n2
    apply:
      - kind: Service
        metadata:
          name: web
          annotations:
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n2"}}}'
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n1}
        status: {podIPs: [{ip: 10.244.1.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: The pod moves to n3
    delete: ["Pod web-a"]
    apply:
      - kind: Pod
        metadata: {name: web-b, labels: {app: web}}
        spec: {nodeName: n3}
        status: {podIPs: [{ip: 10.244.3.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.3.3], nodeName: n3}
  - name: The host becomes n1
    apply:
      - kind: Service
        metadata:
          name: web
          annotations:
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n1"}}}'
