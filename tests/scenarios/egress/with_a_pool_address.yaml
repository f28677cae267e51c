# The egress host also announces the Service's address, since replies must come back to it.
settings: {services: labelled, egress: true}
steps:
  - name: The Service asks for n2 and for an address
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata:
          name: web
          annotations:
            service.antrea.io/external-ip-pool: lan
            k8s.ovn.org/egress-service: '{"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n2"}}}'
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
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
    explain: [default/web]
