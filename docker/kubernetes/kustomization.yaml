# A base. Your overlay gives it an image and a token: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs:
      app.kubernetes.io/name: packcall
    includeSelectors: true

configurations:
  - name-references.yaml

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml

# Empty, so that there is no default token: the server refuses to start until an overlay replaces it.
secretGenerator:
  - name: packcall-token
    literals: [token=]
