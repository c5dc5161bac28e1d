# Lets the replicas share named values through S3, so that a new pod starts on the newest weights.
# List this folder under your overlay's `components`, build the image with EXTRAS=s3, and generate this Secret, without
# which no pod starts:
#
#   secretGenerator:
#     - name: packcall-store
#       literals: [PACKCALL_STORE=s3://BUCKET/PREFIX, AWS_REGION=REGION]
#       envs: [aws-keys.env]    # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless the pod has a role
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

# Each pod keeps a copy of the versions that it uses in /tmp, which is the base's emptyDir.
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: packcall
      spec:
        template:
          spec:
            containers:
              - name: packcall
                envFrom:
                  - secretRef: {name: packcall-store}
