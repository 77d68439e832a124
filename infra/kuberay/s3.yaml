# SeaweedFS, the object store. Omit this file to use a cloud provider's S3: see docs/cloud.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: ipd-sweep-store}
data:
  SWEEP_STORE: s3://sweep
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: s3}
spec:
  serviceName: s3
  selector: {matchLabels: {app: s3}}
  template:
    metadata: {labels: {app: s3}}
    spec:
      enableServiceLinks: false  # service links would set S3_PORT, which SeaweedFS reads
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          # Only the S3 gateway listens on a non-loopback interface, because the filer has no authentication.
          args: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false,
                 -master.peers=none, -master.volumeSizeLimitMB=1024, -volume.max=0,
                 -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -s3.iam=false]
          envFrom: [{secretRef: {name: ipd-sweep-keys}}]
          readinessProbe: {tcpSocket: {port: 8333}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 200Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec: {selector: {app: s3}, ports: [{port: 8333}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: s3-gateway-only}
spec:
  podSelector: {matchLabels: {app: s3}}
  ingress: [{from: [{podSelector: {}}], ports: [{port: 8333}]}]
