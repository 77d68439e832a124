# The MLflow tracking server. Its state is in PostgreSQL and S3.
apiVersion: v1
kind: ConfigMap
metadata: {name: ipd-sweep-mlflow}
data:
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipd-sweep-mlflow}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata: {labels: {app: mlflow}}
    spec:
      serviceAccountName: ipd-sweep-mlflow
      enableServiceLinks: false  # service links would set MLFLOW_PORT, which the server reads
      volumes: [{name: postgres-ca, configMap: {name: postgres-ca, optional: true}}]
      containers:
        - name: mlflow
          image: ipd-sweep
          imagePullPolicy: IfNotPresent
          command: [python, -m, infra.tracking_server, 0.0.0.0, "5000"]
          envFrom:
            - configMapRef: {name: ipd-sweep-store}
            - configMapRef: {name: ipd-sweep-database}
            - secretRef: {name: ipd-sweep-keys}
          env:
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: ipd-sweep-keys, key: POSTGRES_PASSWORD}}
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow:5000,localhost:*,127.0.0.1:*"}
          volumeMounts: [{name: postgres-ca, mountPath: /etc/postgres-ca}]
          readinessProbe: {tcpSocket: {port: 5000}}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec: {selector: {app: mlflow}, ports: [{port: 5000}]}
