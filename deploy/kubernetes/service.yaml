apiVersion: v1
kind: Service
metadata:
  name: trainer-watcher
  labels: {app.kubernetes.io/name: trainer-watcher}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: trainer-watcher}
  ports:
    - {name: http, port: 10722, targetPort: http}
