#!/bin/sh
# dracut sources this before it loads any driver by name.
/usr/sbin/barswapd --hold-drivers
