# shellcheck shell=sh
# Leads a command's process group, and stops the command with all its descendants. Each line on stdin
# sends them TERM. The end of stdin kills them, and that comes even if the server is killed.
#
# $1 is an entry of the command's environment that no other command has. Where there is no /proc of
# Linux's kind, nothing is found there, and only the group is signalled.
#
# Stdout is not for writing. It may be a pipe that is held here for the command to open.

trap '' TERM HUP INT
# The shell exits early if it cannot fork.
trap 'kill -s KILL 0' EXIT
tag=$1

# Each descendant so far, as PID:START. The start time tells it from a later process with the same id.
found=

# Sets `group` and `start` for a process, and fails if that is gone.
inspect() {
    read -r stat <"/proc/$1/stat" || return
    # shellcheck disable=SC2086
    set -- ${stat##*) }
    group=$3 start=${20}
}

# Notes the new processes among those whose files are given, and sends each the signal `on_find`.
add() {
    for file; do
        pid=${file#/proc/} pid=${pid%/*}
        case "|$ids|" in *"|$pid|"*) continue ;; esac
        inspect "$pid" || continue
        kill -s "$on_find" "$pid"
        found="$found $pid:$start" ids="$ids|$pid"
    done
}

# Finds the processes that have the tag, or whose parent, group or session is one that was found.
# The rounds are limited, since processes that are not stopped can fork for ever.
# shellcheck disable=SC2046
search() {
    # The /proc of another namespace has other ids for the same processes.
    read -r self _ </proc/self/stat && [ "$self" = $$ ] || return 0
    on_find=$1 rounds=$2 known=$found found='' ids=$$
    for entry in $known; do
        inspect "${entry%:*}" && [ "$start" = "${entry#*:}" ] && add "/proc/${entry%:*}/stat"
    done
    # The files are listed before grep starts, so that it does not find itself.
    set -- /proc/[0-9]*/environ
    add $(grep -lsF -e "$tag" "$@")
    before=
    while [ "$ids" != "$before" ] && [ $((rounds -= 1)) -ge 0 ]; do
        before=$ids
        set -- /proc/[0-9]*/stat
        add $(grep -lsE "\) . ([0-9]+ ){0,2}($ids) [^)]*\$" "$@")
    done
}

while read -r _; do
    search 0 8
    for entry in $found; do
        # Nobody gets TERM from here twice, since many programs take a second one as an order to quit.
        inspect "${entry%:*}" && [ "$group" != $$ ] && kill -s TERM "${entry%:*}"
    done
    kill -s TERM 0
done

# The first search stops nobody. If the server's exit finds a stopped process in the group, the kernel
# sends the group HUP, and the children of those that die of it could no longer be traced.
search 0 8
# A stopped process cannot fork, so this search finds all that have been started since.
search STOP 64
for entry in $found; do
    kill -s KILL "${entry%:*}"
done
