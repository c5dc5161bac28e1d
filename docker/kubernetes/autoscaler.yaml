apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: packcall
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: packcall
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # A pod's refs end with it, so shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
