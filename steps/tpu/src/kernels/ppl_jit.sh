#!/bin/sh
# Stands where the compiler expects the script that builds a kernel, and notes its first request.
[ -e "$MLKILN_JOB/kernel_request" ] || printf '%s\0' "$@" >"$MLKILN_JOB/kernel_request"
# The compiler has just made this lock file, and aborts for any user who cannot open it.
chmod a+rw "/tmp/ppl_$(basename "$4").lock" 2>/dev/null
exit 1
