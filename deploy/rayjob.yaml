# One sweep on its own autoscaling cluster, for KubeRay 1.6 or later. Set the image and the bucket, then:
#   kubectl create configmap rollmill-sweep --from-file=sweep.yaml --from-file=suite.py
#   kubectl create secret generic rollmill-keys --from-env-file=keys.env
#   kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmill
spec:
  # The run must outlive the head's pod. KubeRay pastes this line into a shell of its own, so keep any further
  # command, and a URL with `&`, inside the single quotes.
  entrypoint: sh -c 'rollmill run /sweep/sweep.yaml --out "s3://YOUR-BUCKET/runs/sweep"'
  # Each retry gets a new cluster and resumes the run.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"  # the image's: see `ray --version`
    authOptions:
      mode: token  # KubeRay makes the token, and gives it to every pod
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs the driver and no trials
        dashboard-host: 0.0.0.0
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: rollmill:0.1.0
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              # Model keys and the bucket's credentials. Never put them in runtimeEnvYAML, which Ray displays.
              envFrom:
                - secretRef: {name: rollmill-keys}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: sweep, mountPath: /sweep, readOnly: true}
          volumes:
            - name: sweep
              configMap: {name: rollmill-sweep}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: worker
                image: rollmill:0.1.0
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
