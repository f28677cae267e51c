# shellcheck shell=bash disable=SC2034 # The other scripts use these.
# Where ovn-kubernetes' own chart puts things, or else OpenShift's cluster network operator.

if [[ $SANDBOX_LAYOUT == openshift ]]; then
  bridge=br-ex
  nb_folder=/run/ovn-ic
  ovnkube_namespace=openshift-ovn-kubernetes
  host_network_namespace=openshift-host-network
  frr_k8s_namespace=openshift-frr-k8s
else
  bridge=breth0
  nb_folder=/run/ovn
  ovnkube_namespace=ovn-kubernetes
  host_network_namespace=ovn-host-network
  frr_k8s_namespace=frr-k8s-system
fi

# On OpenShift, ovnkube's containers have the host's /var/run/ovn-ic as their /var/run/ovn.
make_nb_folder() {
  mkdir -p $nb_folder
  [[ -e /run/ovn ]] || ln -s $nb_folder /run/ovn
}

# OpenShift turns ovnkube's features on in a ConfigMap. AdminNetworkPolicy is left out, for want of its CRDs.
write_openshift_config() {
  cat >/shared/ovnkube.conf <<END
[default]
mtu="1400"

[kubernetes]
ovn-config-namespace="$ovnkube_namespace"
dns-service-namespace="openshift-dns"
dns-service-name="dns-default"

[ovnkubernetesfeature]
enable-egress-ip=true
enable-egress-firewall=true
enable-egress-qos=true
enable-egress-service=true
enable-multi-external-gateway=true
END
  kubectl create configmap -n $ovnkube_namespace ovnkube-config --from-file /shared/ovnkube.conf
}

openshift_ovnkube_flags() {
  echo --config-file=/shared/ovnkube.conf --ovn-empty-lb-events --disable-snat-multiple-gws --enable-multicast
}

# What deploy/openshift.yaml and the release's namespace give the agent.
openshift_agent_flags() {
  echo --egress-beside-ovnkube --frr-k8s-namespace=$frr_k8s_namespace --lease-namespace=$ovnkube_namespace
}
