# One TPU slice on GKE, here 16 TPU7x chips on 4 hosts. Replace IMAGE, BUCKET and POLICY, then: kubectl apply -f jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: coaching
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 100 # after a preemption all hosts start again, and resume
    rules:
      - name: final
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          parallelism: 4 # one pod for each host: the chips of the topology, divided by 4
          completions: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob # a mistake, or divergence: the same command would fail again
                onExitCodes: { operator: In, values: [2, 3] }
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120 # time to save
              serviceAccountName: default # must be able to read and write the bucket
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu7x
                cloud.google.com/gke-tpu-topology: 2x2x4
                cloud.google.com/placement-policy-name: POLICY # the workload policy of the node pool
              containers:
                - name: coaching
                  image: IMAGE
                  args:
                    - train
                    - --config=imagenet10
                    - --config.data.path=gs://BUCKET/imagenet
                    - --workdir=gs://BUCKET/imagenet10
                  env:
                    - { name: COACHING_DISTRIBUTED, value: "1" }
                  ports:
                    - containerPort: 8471 # between the TPU runtimes
                  resources:
                    limits:
                      google.com/tpu: 4
