# A KubeRay RayJob: GRPO on two nodes of eight GPUs. It needs KubeRay 1.6, and has not been tried on it.
#
# It needs an image with rlhf-ray installed, and a ReadWriteMany volume that holds the job's files and its output.
# `kubectl apply -f rayjob.yaml` starts it. To resume from the last checkpoint after a failure, delete the RayJob and
# apply it again: Kubernetes does nothing with one that it has already.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlhf-ray
spec:
  entrypoint: >-
    rlhf-ray train /shared/jobs/grpo_8b.yaml output=/shared/runs/grpo_8b
    cluster.nodes=2 cluster.devices_per_node=8 cluster.device=h100 cluster.wait_seconds=900
  runtimeEnvYAML: |
    env_vars:
      HF_HOME: /shared/huggingface
      RAY_JOB_STOP_WAIT_TIME_S: "600"  # time for one step and one checkpoint after `ray job stop`
  backoffLimit: 2 # new clusters, for the loss of the head node; rlhf-ray itself outlives that of a worker node
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image YOUR_IMAGE
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: YOUR_SHARED_VOLUME}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
