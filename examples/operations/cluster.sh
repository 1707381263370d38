#!/usr/bin/env bash
# A real Kubernetes API server on loopback, with no nodes. Both namespaces have a Deployment named checkout, which Ann
# may scale and Bob may only read. Its files go in cluster/, and its processes' ids in cluster/pids.
set -euo pipefail
mkdir cluster && cd cluster
API=https://127.0.0.1:6443 ETCD=http://127.0.0.1:2379 PEER=http://127.0.0.1:2380

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=cluster \
  -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt 2> log
for user in admin ann bob; do openssl rand -hex 16 > $user.token; done
printf '%s\n' "$(< admin.token),admin,1,system:masters" "$(< ann.token),ann,2" "$(< bob.token),bob,3" > tokens.csv

etcd --listen-client-urls $ETCD --advertise-client-urls $ETCD --listen-peer-urls $PEER \
  --initial-advertise-peer-urls $PEER --initial-cluster default=$PEER >> log 2>&1 &
echo $! > pids
kube-apiserver --etcd-servers $ETCD --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "${API##*:}" \
  --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv --authorization-mode RBAC \
  --service-account-issuer $API --service-account-key-file tls.crt --service-account-signing-key-file tls.key \
  --service-cluster-ip-range 10.0.0.0/24 --endpoint-reconciler-type none >> log 2>&1 &
echo $! >> pids

export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/cache
cat > kubeconfig <<END
clusters: [{name: example, cluster: {server: "$API", certificate-authority: tls.crt}}]
users: [{name: admin, user: {tokenFile: admin.token}}]
contexts: [{name: example, context: {cluster: example, user: admin}}]
current-context: example
END
curl -fs --retry 120 --retry-all-errors --retry-delay 1 --cacert tls.crt -o /dev/null $API/readyz

kubectl create clusterrole read --verb get,list --resource deployments,deployments/scale
kubectl create clusterrole scale --verb patch --resource deployments/scale
kubectl create clusterrolebinding read --clusterrole read --user ann --user bob
kubectl create clusterrolebinding scale --clusterrole scale --user ann
for namespace in staging production; do
  kubectl create namespace $namespace
  kubectl create deployment checkout --namespace $namespace --image checkout --replicas 2
done
kubectl get --raw /openapi/v3/apis/apps/v1 > apps.json
