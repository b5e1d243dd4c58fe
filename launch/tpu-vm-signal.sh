folder=~/.llm-launch/@ATTEMPT@
mkdir -p ~/.llm-launch
# If the command has not started here yet, it now never will.
mkdir "$folder" 2>/dev/null && echo 143 >"$folder/status"
[ -e "$folder/pid" ] || [ -e "$folder/status" ] || sleep 3
# The launcher may have missed this line while it was cut off.
grep -s -m 1 -E '@SAVED@' "$folder/err"
# Once the command has ended or the machine has rebooted, the pid may be another program's.
[ -e "$folder/status" ] || flock -n ~/.llm-launch/lock true || kill -s @SIGNAL@ -- "-$(cat "$folder/pid")"
