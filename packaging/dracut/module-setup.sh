#!/bin/bash
# Puts barswap's udev rules, and what they run, into an initramfs that dracut makes.
# dracut sets the variables, and calls the functions.
# shellcheck disable=SC2154

check() {
  require_binaries /usr/sbin/barswapd
}

install() {
  inst_binary /usr/sbin/barswapd
  inst_rules 70-barswap.rules 99-zz-barswap.rules
  # It may add boards.
  [[ ! -e /etc/barswap/config.toml ]] || inst_simple /etc/barswap/config.toml
  # Drivers that are named by force_drivers or rd.driver.pre load before udev has seen any device.
  inst_hook cmdline 00 "$moddir/barswap-hold.sh"
  if dracut_module_included systemd; then
    inst_simple "$systemdsystemunitdir/barswap-hold.service"
    $SYSTEMCTL -q --root "$initdir" add-wants sysinit.target barswap-hold.service
  fi
}
