#!/bin/sh
# Set for cargo itself, this variable would have it rebuild every dependency.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format=json \
    --document-private-items --document-hidden-items --cap-lints=allow
