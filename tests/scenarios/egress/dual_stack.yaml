# Each family leaves with its own ingress IP, through one host. A family with no ingress IP is not steered.
settings: {services: labelled, egress: true}
steps:
  - name: A dual-stack Service has only an IPv4 ingress IP
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec:
          type: LoadBalancer
          clusterIPs: [10.96.0.10, "fd96::10"]
          ports: [{port: 80}]
          selector: {app: web}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}, {ip: "fd00:2::3"}]}
    explain: [default/web]
  - name: It gets an IPv6 one
    apply:
      - kind: Service
        metadata: {name: web}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}, {ip: "2001:db8:f::1"}]}}
    explain: [default/web]
