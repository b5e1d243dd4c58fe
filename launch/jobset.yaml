# What all jobs share. llm/launchers/kubernetes.py adds the name, the command and the hardware.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {}
spec:
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    # The old pods must finish saving before the new ones look for a checkpoint.
    restartStrategy: BlockingRecreate
    # llm/launchers/supervisor.py chooses a pod's status. Any but these counts towards maxRestarts.
    rules:
      - name: final
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code 1 ", "exit code 2 "]
      - name: uncounted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code 75 ", "condition DisruptionTarget "]
  replicatedJobs:
    - name: hosts
      template:
        spec:
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: FailJob
                onExitCodes: {containerName: llm, operator: In, values: [1, 2, 75]}
          template:
            spec:
              restartPolicy: Never
              # Otherwise the command has pid 1, and ignores SIGTERM while it has no handler.
              shareProcessNamespace: true
              containers:
                - name: llm
                  # NCCL needs more shared memory than a container's 64 MB.
                  volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
              volumes: [{name: shared-memory, emptyDir: {medium: Memory}}]
