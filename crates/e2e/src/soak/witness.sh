# Writes down, every 2 s, the time and each card that the kernel lets this container open.
for minor in 0 1 2; do test -e /dev/nvidia$minor || mknod /dev/nvidia$minor c 195 $minor; done
test -e /dev/nvidiactl || mknod /dev/nvidiactl c 195 255
read -r now _ </proc/uptime
log=/out/${HOSTNAME}_$now
trap exit TERM
while :; do
  open=$(cat /dev/nvidia[0-2] 2>&1 | grep -vc 'not permitted')
  cards=$(nvml-client 2>/dev/null | sed -n 's/.*UUID: \(.*\))/\1/p; s/.*MiB . \(.*\) MiB/\1/p' | tr '\n' ' ')
  read -r now _ </proc/uptime
  echo "$now $open $cards" >>"$log"
  sleep 2 &
  wait
done
