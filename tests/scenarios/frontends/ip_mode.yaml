# An ingress IP with ipMode Proxy is not served, nor is an entry with only a host name. The NodePort is.
steps:
  - name: The status has three entries
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
        status:
          loadBalancer:
            ingress:
              - {ip: 198.51.100.1, ipMode: VIP}
              - {ip: 198.51.100.2, ipMode: Proxy}
              - {hostname: lb.example.com}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
