#!/bin/sh
# The contract of NVIDIA's driver images, for the simulated driver. PAD_MIB makes it as large as a real one.
set -eu
test "$1" = init
root=/run/nvidia/driver
pid_file=/run/nvidia/nvidia-driver.pid

unload() {
  driver-steps unload || return 1
  if grep -q " $root " /proc/self/mountinfo; then umount -l "$root"; fi
}

echo $$ >"$pid_file"
unload
driver-steps install
head -c $((${PAD_MIB:-0} * 1048576)) /dev/zero >>"/usr/lib/x86_64-linux-gnu/libnvidia-rtcore.so.$DRIVER_VERSION"
driver-steps load
# A second copy of the cgroups on the node would lead runc astray.
mount --make-runbindable /sys
mount --make-private /sys
mkdir -p "$root"
mount --rbind / "$root"

sleep 2147483647 &
trap 'kill $!; unload && rm "$pid_file"; exit' TERM
wait
