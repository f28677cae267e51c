# Sharers have one announcer, which must suit them all.
settings: {services: labelled}
steps:
  - name: The first holder gets n1
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata:
          name: web
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerIP: 172.18.1.5
  - name: A Local sharer has its only pod on n2
    apply:
      - kind: Service
        metadata:
          name: mail
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.11
          ports: [{port: 25}]
          loadBalancerIP: 172.18.1.5
          externalTrafficPolicy: Local
      - kind: EndpointSlice
        metadata: {name: mail-1, labels: {kubernetes.io/service-name: mail}}
        addressType: IPv4
        ports: [{port: 2525}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [default/web]
