#!/bin/sh
# Asks for the sandbox's own layer over the system, and then runs the real program.
layer=/.system-layer waited=0
until [ -e $layer/mounted ]; do
    if [ -e $layer/failed ]; then
        cat $layer/failed >&2
        exit 100
    elif [ $waited = 0 ]; then
        echo 1<>$layer/request
    elif [ $waited = 1200 ]; then
        echo 'E: the layer for packages was not ready within a minute. Try again, or use the template "base".' >&2
        exit 100
    fi
    waited=$((waited + 1))
    sleep 0.05
done
# A sandbox begins without lists of packages.
case " $* " in
*" install "*) ls /var/lib/apt/lists/*Packages* >/dev/null 2>&1 || /usr/bin/apt-get -qq update ;;
esac
exec "/usr/bin/${0##*/}" "$@"
