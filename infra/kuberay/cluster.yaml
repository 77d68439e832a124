# The Ray cluster. It is stateless: a new head pod resumes a sweep from PostgreSQL and S3.
# Bind cloud IAM roles to these two service accounts. The operator grants the head's account
# permission to scale the cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipd-sweep-head}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipd-sweep-worker}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: ipd-sweep}
spec:
  rayVersion: "2.61.0"
  # The operator generates the token in a Secret with the cluster's name, unless that Secret exists.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  # Autoscaler v2 reports its node types to the driver, so a sweep waits for a GPU instead of failing.
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        restartPolicy: Never
        serviceAccountName: ipd-sweep-head
        enableServiceLinks: false
        volumes: &volumes [{name: postgres-ca, configMap: {name: postgres-ca, optional: true}}]
        containers:
          - name: head
            image: ipd-sweep
            imagePullPolicy: IfNotPresent
            envFrom: &env_sources
              - configMapRef: {name: ipd-sweep-store}
              - configMapRef: {name: ipd-sweep-database}
              - configMapRef: {name: ipd-sweep-mlflow}
              - secretRef: {name: ipd-sweep-keys}
            env: &password
              - name: PGPASSWORD
                valueFrom: {secretKeyRef: {name: ipd-sweep-keys, key: POSTGRES_PASSWORD}}
            volumeMounts: &mounts [{name: postgres-ca, mountPath: /etc/postgres-ca}]
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: ipd-sweep-worker
          enableServiceLinks: false
          volumes: *volumes
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: ipd-sweep
              imagePullPolicy: IfNotPresent
              envFrom: *env_sources
              env: *password
              volumeMounts: *mounts
              resources:
                requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
    # Shard generation and trials without a GPU use these nodes.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: ipd-sweep-worker
          enableServiceLinks: false
          volumes: *volumes
          containers:
            - name: worker
              image: ipd-sweep
              imagePullPolicy: IfNotPresent
              envFrom: *env_sources
              env: *password
              volumeMounts: *mounts
              resources:
                requests: {cpu: "8", memory: 16Gi}
                limits: {cpu: "8", memory: 16Gi}
