# One training run on Kubernetes, with KubeRay 1.6 or later. Replace YOUR_REGISTRY and YOUR_BUCKET, then:
#   kubectl create secret generic cfx-storage --from-env-file=s3.env   # AWS_ACCESS_KEY_ID=…, AWS_SECRET_ACCESS_KEY=…
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cfx-joint
spec:
  entrypoint: >-
    cfx train joint data=s3://YOUR_BUCKET/shards classifier=s3://YOUR_BUCKET/runs/model
    out=s3://YOUR_BUCKET/runs/joint workers=4
  backoffLimit: 2  # If the head is lost, a new cluster resumes the run.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the driver and no worker.
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR_REGISTRY/cfx-dist:0.3.0
              envFrom:
                - secretRef: {name: cfx-storage}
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
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_REGISTRY/cfx-dist:0.3.0
                envFrom:
                  - secretRef: {name: cfx-storage}
                resources:  # The disk holds the node's copy of the shards.
                  requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1", ephemeral-storage: 50Gi}
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
