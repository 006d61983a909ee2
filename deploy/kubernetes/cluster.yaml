apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: mgdense
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      volumes: &volumes
        - {name: tls, secret: {secretName: mgdense-tls, defaultMode: 288}} # mode 0440
        - {name: data, persistentVolumeClaim: {claimName: mgdense-data}}
      containers:
        - name: scheduler
          image: &image mgdense:local
          command: [/opt/mgdense/scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          volumeMounts: &mounts
            - {name: tls, mountPath: /etc/mgdense, readOnly: true}
            - {name: data, mountPath: /data}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: mgdense, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: *user
      volumes: *volumes
      containers:
        - name: worker
          image: *image
          command: [/opt/mgdense/worker]
          args: [--name, $(DASK_WORKER_NAME)]
          env:
            # Left out, the operator sets a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://mgdense-scheduler:8786"}
          resources:
            limits: {nvidia.com/gpu: "1", memory: 32Gi}
          volumeMounts: *mounts
