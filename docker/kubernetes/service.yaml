apiVersion: v1
kind: Service
metadata:
  name: packcall
spec:
  # Headless: DNS lists the ready pods, and the client spreads its calls. A cluster IP would pin it to one pod.
  clusterIP: None
  selector:
    app.kubernetes.io/name: packcall
    app: packcall
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: direct, port: 50053, targetPort: direct, appProtocol: tcp}
