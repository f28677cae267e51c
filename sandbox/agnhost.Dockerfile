# The pods of Kubernetes' e2e suite run agnhost, and the suite runs these tools in them.
ARG BASE_IMAGE=debian:13-slim
FROM $BASE_IMAGE
RUN apt-get update && apt-get install -y --no-install-recommends bind9-dnsutils curl iproute2 netcat-openbsd wget \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY agnhost /
# The suite expects BusyBox's wget, which tries once.
RUN ln -s agnhost /agnhost-2 && echo 'tries = 1' >>/etc/wgetrc
ENTRYPOINT ["/agnhost"]
CMD ["pause"]
