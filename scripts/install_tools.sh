#!/usr/bin/env bash
# Installs the servers and linters that the tests use into .tools/bin. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "make tools needs micromamba: https://mamba.readthedocs.io" >&2; exit 1; }

packages=(postgresql pgvector redis-server grpcurl kubernetes-server kubernetes-client etcd kubernetes-helm docker-compose)
programs=(initdb postgres pg_ctl psql pg_dump redis-server grpcurl kube-apiserver kubectl etcd helm docker-compose)

if [ "$(cat .tools/packages 2>/dev/null)" != "${packages[*]}" ]; then
  micromamba create --yes --quiet --prefix "$PWD/.tools/env" --override-channels --channel conda-forge "${packages[@]}"
  echo "${packages[*]}" >.tools/packages
fi
mkdir -p .tools/bin
for program in "${programs[@]}"; do
  ln -sf "../env/bin/$program" ".tools/bin/$program"
done
