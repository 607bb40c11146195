#!/bin/bash
# Runs under systemd in a Debian that has never seen the checkout.
trap 'journalctl --no-pager -u borehole | tail -20; systemctl poweroff -ff' EXIT
set -ex
export HOME=/root MINIO_CI_CD=1 MINIO_UPDATE=off MINIO_BROWSER=off MINIO_ROOT_USER=someone MINIO_ROOT_PASSWORD=password
export MC_HOST_local=http://someone:password@127.0.0.1:9000
soon() { for _ in $(seq 120); do eval "$1" >/dev/null 2>&1 && return; sleep 1; done; return 1; }

minio server --address 127.0.0.1:9000 '/srv/d{1...4}' >/dev/null 2>&1 &
soon 'mc mb local/photos'

use() {
  systemctl is-enabled borehole
  soon 'borehole status'
  test -s /usr/share/man/man1/borehole-record.1.gz
  (source /usr/share/bash-completion/completions/borehole && complete -p borehole)

  # MinIO answers 403 to the spans, which shows that the service sent them.
  sed -i 's|^# endpoint.*|endpoint = "http://127.0.0.1:9000"|; s|^sample_rate.*|sample_rate = 1|' /etc/borehole/borehole.toml
  soon 'mc ls local/photos && borehole status | grep export_refused'
  borehole config set target enable=off
  systemctl restart borehole
  soon 'borehole config get target enable | grep off'
  borehole config reset
  systemctl stop borehole

  borehole record -o "/root/$1.gz" 2>"/root/$1.log" &
  soon "grep tracing /root/$1.log"
  mc cp /usr/bin/bash "local/photos/$1" >/dev/null
  sleep 2 && kill $! && wait $!
  zgrep s3.PutObject "/root/$1.gz" | grep -q disk.write
  borehole analyze --report "/root/$1.gz" | grep s3.PutObject
}

dpkg --install /root/borehole.deb
use deb
dpkg --install /root/borehole.deb
systemctl is-active borehole
grep '^endpoint' /etc/borehole/borehole.toml
dpkg --purge borehole
test ! -e /etc/borehole -a ! -e /var/lib/borehole -a -z "$(pidof borehole)"
echo "passed: .deb"

rpm --install --nodeps /root/borehole.rpm
use rpm
systemctl start borehole
rpm --erase borehole
test ! -e /usr/bin/borehole -a -z "$(pidof borehole)"
echo "passed: .rpm"
