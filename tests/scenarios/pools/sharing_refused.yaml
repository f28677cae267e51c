# A newcomer is refused if its port clashes, or if both are Local and select different pods.
settings: {services: labelled}
steps:
  - name: A Local Service holds the address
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
          selector: {app: web}
          externalTrafficPolicy: Local
          loadBalancerIP: 172.18.1.5
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: One newcomer has its port
    apply:
      - kind: Service
        metadata:
          name: clash
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.11
          ports: [{port: 80}]
          loadBalancerIP: 172.18.1.5
  - name: Another selects other pods
    apply:
      - kind: Service
        metadata:
          name: mail
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.12
          ports: [{port: 25}]
          selector: {app: mail}
          externalTrafficPolicy: Local
          loadBalancerIP: 172.18.1.5
