# The node with the fewest egress services wins. A label that would pass 63 characters ends in a digest.
settings: {services: labelled, egress: true}
steps:
  - name: The first Service gets n1
    apply:
      - kind: Service
        metadata: {name: mail, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: mail-pod}
        spec: {nodeName: n2}
        status: {podIP: 10.244.2.11}
      - kind: EndpointSlice
        metadata: {name: mail-1, labels: {kubernetes.io/service-name: mail}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.11], nodeName: n2}
  - name: The second gets n2
    apply:
      - kind: Service
        metadata:
          name: a-name-that-is-too-long-for-a-label-with-its-namespace-in-front
          annotations: {k8s.ovn.org/egress-service: "{}"}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.12, ports: [{port: 80}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.2}]}}
      - kind: Pod
        metadata: {name: a-name-that-is-too-long-for-a-label-with-its-namespace-in-front-pod}
        spec: {nodeName: n2}
        status: {podIP: 10.244.2.12}
      - kind: EndpointSlice
        metadata:
          name: a-name-that-is-too-long-for-a-label-with-its-namespace-in-front-1
          labels:
            kubernetes.io/service-name: a-name-that-is-too-long-for-a-label-with-its-namespace-in-front
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.12], nodeName: n2}
