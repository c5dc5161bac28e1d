# The label `app` follows the Service's name, so that an overlay's namePrefix or nameSuffix gives it pods of its own.
nameReference:
  - kind: Service
    version: v1
    fieldSpecs:
      - {kind: Service, path: spec/selector/app}
      - {kind: PodDisruptionBudget, path: spec/selector/matchLabels/app}
      - {kind: Deployment, path: spec/selector/matchLabels/app}
      - {kind: Deployment, path: spec/template/metadata/labels/app}
      - {kind: Deployment, path: spec/template/spec/topologySpreadConstraints/labelSelector/matchLabels/app}
