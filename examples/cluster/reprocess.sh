#!/bin/sh
# reprocess.sh RAY_ADDRESS s3://BUCKET RECORDINGS [OPTION OF RUN...]
set -eu
address=$1 bucket=$2 recordings=$3
shift 3
spikeline ingest "$recordings" --out "$bucket/spikes.zarr" --rate 20kHz
spikeline run "$(dirname "$0")/graph.yaml" "$bucket/spikes.zarr" --out "$bucket/images.zarr" \
    --address "$address" --overwrite "$@"
