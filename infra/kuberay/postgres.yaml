# PostgreSQL, for studies and runs. Omit this file to use a managed database: see docs/cloud.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: ipd-sweep-database}
data:
  SWEEP_STUDY_DB: postgresql://sweep@postgres/sweep
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  serviceName: postgres
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      enableServiceLinks: false
      containers:
        - name: postgres
          image: postgres:18
          env:
            - {name: POSTGRES_USER, value: sweep}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: ipd-sweep-keys, key: POSTGRES_PASSWORD}}
          readinessProbe: {exec: {command: [pg_isready, --host=127.0.0.1]}}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {selector: {app: postgres}, ports: [{port: 5432}]}
