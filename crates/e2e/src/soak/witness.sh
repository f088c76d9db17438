# Writes down, every 2 s, the time and each card that the kernel lets this container open.
for minor in 0 1 2; do test -e /dev/nvidia$minor || mknod /dev/nvidia$minor c 195 $minor; done
test -e /dev/nvidiactl || mknod /dev/nvidiactl c 195 255
read -r now _ </proc/uptime
log=/out/${HOSTNAME}_$now
trap exit TERM
while :; do
  open=$(cat /dev/nvidia[0-2] 2>&1 | grep -vc 'not permitted')
  seen=$(nvml-client 2>/dev/null)
  cards=$(echo "$seen" | sed -n 's/.*UUID: \(GPU.*\))/\1/p; s/.*MiB . \(.*\) MiB/\1/p' | tr '\n' ' ')
  instances=$(echo "$seen" | sed -n 's/.*UUID: \(MIG.*\))/\1/p' | tr '\n' ' ')
  read -r now _ </proc/uptime
  echo "$now $open $cards$instances" >>"$log"
  sleep 2 &
  wait
done
