folder=~/.llm-launch/@ATTEMPT@
mkdir -p ~/.llm-launch
from=0
echo "llm launch: $HOSTNAME is connected" >&2
# gcloud runs this again when a connection drops. The command lives on, and is then only followed.
if mkdir "$folder" 2>/dev/null; then
    from=+1
    touch "$folder"/{out,err}
    set -m
    (
        trap "" HUP
        if ! declare -p HOME @CARRIERS@ &>/dev/null; then
            echo "Error: sshd on $HOSTNAME drops the job's variables. Add 'AcceptEnv LC_*' to its sshd_config." >&2
            status=2
        elif flock -w 2 9; then
            set -m
            LLM_COORDINATOR=auto LLM_ACCELERATORS=tpu @COMMAND@ 9>&- &
            echo $! >"$folder/pid"
            set +m
            wait $!
            status=$?
            kill -s KILL -- "-$!" 2>/dev/null # any children that it has left
        else
            echo "Error: another job is running on $HOSTNAME. Its pid and log are in ~/.llm-launch there." >&2
            status=2
        fi
        echo $status >"$folder/status"
    ) 9>~/.llm-launch/lock </dev/null >>"$folder/out" 2>>"$folder/err" &
    echo $! >"$folder/keeper"
    set +m
fi
# After a reboot the lock is free, and the keeper's pid may be another program's.
if [ $from = +1 ] || ! flock -n ~/.llm-launch/lock true && keeper=$(cat "$folder/keeper" 2>/dev/null); then
    tail -f -s 0.1 -n $from --pid="$keeper" "$folder/out" &
    tail -f -s 0.1 -n $from --pid="$keeper" "$folder/err" >&2
    wait $!
fi
status=$(cat "$folder/status" 2>/dev/null) || status=69
echo "llm launch: $HOSTNAME exited with $status" >&2
exit "$status"
