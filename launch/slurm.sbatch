#!/bin/bash
@DIRECTIVES@

restarts=@RESTARTS@ trains=@TRAINS@ asked_for_no_gpus=@UNASKED@
saved_line='@SAVED@'

# What each task runs. srun returns only the highest status, so the tasks report their own.
read -r -d '' task <<'END'
why=''
trap 'why=" after a signal"' TERM INT
export LLM_PROCESS_ID=$SLURM_PROCID
@COMMAND@
status=$?
((status == 0)) || echo "llm launch: process $SLURM_PROCID on $SLURMD_NODENAME exited with $status$why" >&2
((status == 0 || status == 75)) && exit 0
sleep 5 # for the rest to report, before srun kills them
exit "$status"
END

say() { echo "llm launch: $*" >&2; }

# A process that loses a peer exits with 69, or JAX ends it with 1 or SIGABRT.
may_have_lost_peer() { (($1 == 69 || $1 == 1 || $1 == 134)); }

# Passes the tasks' standard error on, and returns the status of the failure that caused the others.
root_cause() {
    local line status first=0 since
    while IFS= read -r line || [[ $line ]]; do
        printf '%s\n' "$line" >&2
        [[ $line =~ $saved_line ]] && : >"$notes/saved"
        [[ $line =~ llm\ launch:\ process\ .*\ exited\ with\ ([0-9]+)(\ after\ a\ signal)?$ ]] || continue
        status=${BASH_REMATCH[1]}
        ((status == 75)) && [[ ${BASH_REMATCH[2]} ]] && : >"$notes/signalled"
        if ((first == 0)); then
            first=$status since=$SECONDS
        elif may_have_lost_peer "$first" && ! may_have_lost_peer "$status" && ((SECONDS - since <= 2)); then
            first=$status
        fi
    done
    return "$first"
}

attempt() {
    trap '' TERM
    srun --export=ALL --cpu-bind=none --kill-on-bad-exit=1 --wait=0 \
        ${SLURM_CPUS_PER_TASK:+-c "$SLURM_CPUS_PER_TASK"} /bin/bash -c "$task" 2>&1 >&3 | root_cause
    local statuses=("${PIPESTATUS[@]}")
    # A task that is lost together with its node reports nothing.
    return $((statuses[1] ? statuses[1] : statuses[0] ? 69 : 0))
} 3>&1

# The id of an array's last task is also that of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
expiring='' cancelled=''
trap 'expiring=1; say "the time limit is near"; scancel --signal=TERM "$job"' USR1
trap 'cancelled=1; scancel --signal=TERM "$job" 2>/dev/null' TERM

for name in @SECRETS@; do
    declare -p "@CARRIER@$name" &>/dev/null || declare -p "$name" &>/dev/null && continue
    say "$name is not set. Export it before you submit this script."
    exit 2
done
if ((asked_for_no_gpus)) && sinfo --noheader --nodes="$SLURM_JOB_NODELIST" --format=%G | grep -q gpu:; then
    say "these nodes have GPUs, so the job must use them. Ask with -o gpus-per-node=N, or set JAX_PLATFORMS=cpu."
    export LLM_ACCELERATORS=gpu
fi

# How many allocations in a row have saved nothing. Only this file lasts from one to the next.
idle_file=.llm-launch-$job
idle=$(cat "$idle_file" 2>/dev/null)
[[ $SLURM_RESTART_COUNT && $idle =~ ^[1-9][0-9]*$ ]] || idle=0
rm -f "$idle_file"
notes=$(mktemp -d 2>/dev/null || mktemp -d -p /tmp) || exit 69
trap 'rm -rf "$notes"' EXIT

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export LLM_PROCESSES=$SLURM_NTASKS
used=0 progressed=''
for ((start = 0; ; start++)); do
    export LLM_COORDINATOR=$host:$((20000 + (SLURM_JOB_ID * 16 + start) % 10000))
    attempt &
    while kill -0 $! 2>/dev/null; do wait $!; done # a signal ends `wait` early
    wait $!
    status=$?
    rm "$notes/saved" 2>/dev/null && used=0 idle=0 progressed=1
    ((status == 75)) && break
    ((status == 69 || status > 128)) || exit "$status"
    [[ $expiring$cancelled ]] && break
    ((++used <= restarts)) || break
    say "restart $used of $restarts"
done

[[ $cancelled ]] && exit "$status"
if [[ $expiring && ! $progressed ]] && ((status == 143 && start == 0)); then
    say "the command stopped without saving, so a requeue would not get further"
    exit 69
fi
# A run that was making progress may have a sick node, so it gets one more allocation.
if ((used > restarts)) && ! [[ $progressed && $restarts != 0 ]]; then
    say "no restart is left"
    exit 69
fi
# A preemption, whose warning goes to the tasks alone, is not counted. Nor is the time limit of a command
# that keeps its work without checkpoints. Peers that never came are, since all the nodes were there.
if [[ ! $progressed ]] && ! [[ -e $notes/signalled && (! $expiring || $trains == 0) ]]; then
    if ((++idle > restarts)); then
        say "$idle allocation(s) in a row saved nothing. See the errors above, or raise the time limit."
        exit 69
    fi
fi
((idle == 0)) || echo "$idle" >"$idle_file" || exit 69
say "requeueing"
scontrol requeue "$job"
exit 75
