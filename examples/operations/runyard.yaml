credentials:
  kube: {kind: caller}
tools:
  openapi:
    - name: kube
      spec: cluster/apps.json
      base_url: https://127.0.0.1:6443
      ca_file: cluster/tls.crt
      credential: kube
      operations:
        - listAppsV1DeploymentForAllNamespaces
        - readAppsV1NamespacedDeploymentScale
        - patchAppsV1NamespacedDeploymentScale
      tools:
        patchAppsV1NamespacedDeploymentScale: {approval: reviewer}
