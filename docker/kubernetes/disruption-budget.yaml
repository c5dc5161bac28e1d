apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: packcall
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: packcall
      app: packcall
