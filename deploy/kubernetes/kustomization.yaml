# The one file to edit. See docs/operating/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: btrlog
resources:
  - base

components:
  # Before Kubernetes 1.35, pods are not told their zone:
  # - zone-lookup
  # For S2's API:
  # - gateway

images:
  # Where you have pushed the image from deploy/Dockerfile.
  - name: btrlog
    newName: btrlog
    newTag: local

configMapGenerator:
  # Variables for the nodes. A change here restarts them in turn.
  - name: btrlog
    literals:
      - BTRLOG_STORE=s3://my-bucket/wal
      - AWS_REGION=us-east-1
      # A change of these two resizes each node in turn. The claim and the memory must fit them.
      - BTRLOG_JOURNAL_SIZE=1GiB
      - BTRLOG_THREADS=2
